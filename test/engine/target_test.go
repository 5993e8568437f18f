package engine_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"math/big"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"safe-ipam/test/lab"
)

// certificates returns a directory as DOCKER_CERT_PATH names one. Its single
// certificate is the authority's, the server's and the client's.
func certificates(t *testing.T) string {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	lab.Must(t, err)
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		IsCA: true, BasicConstraintsValid: true,
	}
	template.Subject.CommonName = "lab"
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	lab.Must(t, err)
	secret, err := x509.MarshalPKCS8PrivateKey(key)
	lab.Must(t, err)

	dir := lab.TempDir(t)
	for name, block := range map[string]pem.Block{
		"ca.pem":   {Type: "CERTIFICATE", Bytes: cert},
		"cert.pem": {Type: "CERTIFICATE", Bytes: cert},
		"key.pem":  {Type: "PRIVATE KEY", Bytes: secret},
	} {
		lab.WriteFile(t, filepath.Join(dir, name), string(pem.EncodeToMemory(&block)))
	}
	return dir
}

// reachAlike runs the docker command and "docker ipam" with the same environment
// and global flags, and requires that both reach dockerd, or neither.
func reachAlike(d *lab.Docker, reached bool, env, flags string) {
	d.T.Helper()
	lab.CopyFile(d.T, lab.Binary(d.T), filepath.Join(d.Dir, "docker-config", "cli-plugins", "docker-ipam"))
	run := func(command string) lab.Result {
		return d.Try("env", strings.Fields(fmt.Sprintf("DOCKER_HOST= %s docker %s %s", env, flags, command))...)
	}
	lab.Equal(d.T, "docker reaches it with "+env+" "+flags, run("network ls").Status == 0, reached)
	if r := run("ipam doctor"); reached {
		r.Expect(d.T, 0, "ok: no problem with 1 network")
	} else {
		r.Expect(d.T, 2, "could not examine Docker's networks")
	}
}

func TestEngineOverTLS(t *testing.T) {
	good, foreign := certificates(t), certificates(t)
	files := func(ca, own string) string {
		return fmt.Sprintf(" --tlscacert %s/ca.pem --tlscert %s/cert.pem --tlskey %[2]s/key.pem", ca, own)
	}
	d, _ := bareDocker(t, strings.Fields("--host tcp://127.0.0.1:2376 --tlsverify"+files(good, good))...)
	d.Docker("context create secure --docker",
		fmt.Sprintf("host=tcp://127.0.0.1:2376,ca=%s/ca.pem,cert=%[1]s/cert.pem,key=%[1]s/key.pem", good))

	const host = "DOCKER_HOST=127.0.0.1:2376 "
	reachAlike(d, true, "", "-H 127.0.0.1:2376 --tlsverify"+files(good, good))
	reachAlike(d, true, host+"DOCKER_CERT_PATH="+good, "--tlsverify")
	reachAlike(d, true, host+"DOCKER_TLS_VERIFY=1 DOCKER_CERT_PATH="+good, "")
	reachAlike(d, true, host, "--tls"+files(foreign, good))
	reachAlike(d, true, "", "--context secure")
	reachAlike(d, false, host, "")
	reachAlike(d, false, host, "--tlsverify"+files(foreign, good))
	reachAlike(d, false, host, "--tlsverify"+files(good, foreign))

	d.Env = append(d.Env, strings.Fields(host+"DOCKER_TLS_VERIFY=1 DOCKER_CERT_PATH="+good)...)
	d.CLI("doctor").Expect(t, 0, "ok: no problem with 1 network")
}

func TestEngineAtHostAndPort(t *testing.T) {
	d, _ := bareDocker(t, "--host", "tcp://127.0.0.1:2375", "--tls=false")
	reachAlike(d, true, "DOCKER_HOST=127.0.0.1:2375", "")
	reachAlike(d, false, "DOCKER_HOST=127.0.0.1:2374", "")
	d.Env = append(d.Env, "DOCKER_HOST=127.0.0.1:2375")
	d.CLI("doctor").Expect(t, 0, "ok: no problem with 1 network")
}
