package dockerd

import (
	"path/filepath"
	"strings"
	"testing"

	"safe-ipam/test/lab"
)

func TestWhereAReloadDoesDamage(t *testing.T) {
	const pools = `{"default-address-pools": [{"base": "10.80.0.0/16", "size": 24}]}`
	for _, c := range []struct{ version, args, file, want string }{
		{version: "20.10", file: pools},
		{version: "27.5"},
		{version: "27.5", file: pools, want: "cannot parse"},
		{version: "28.0", want: "host-gateway"},
		{version: "29.2", want: "host-gateway"},
		{version: "29.3", file: pools},
		{version: "29.10"},
		{version: ""}, // as from a build of someone's own
		{version: "20.10", args: "--max-concurrent-uploads 1", want: "drop its flag --max-concurrent-uploads"},
		{version: "29.7", args: "-D --feature=cdi=true", want: "drop its flag --feature"},
		{version: "29.7", args: "--label feature --live-restore", file: `{"max-concurrent-uploads": 1}`},
	} {
		config := ReadConfig(ParseFlags(strings.Fields(c.args)), lab.WriteFile(t, filepath.Join(t.TempDir(), "daemon.json"), c.file))
		if got := string(config.reloadDamage(c.version)); !strings.Contains(got, c.want) || (got == "") != (c.want == "") {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}

func TestTheFileOfDockersUnit(t *testing.T) {
	for command, want := range map[string]string{
		"{ path=/usr/bin/dockerd ; argv[]=/usr/bin/dockerd -H fd:// ; ignore_errors=no }":              DefaultConfigFile,
		"{ path=/usr/bin/dockerd ; argv[]=/usr/bin/dockerd --config-file /a.json ; ignore_errors=no }": "/a.json",
		"{ argv[]=/usr/sbin/dockerd $DOCKER_OPTS ; }\nDOCKER_OPTS=\"-D --config-file='/b.json'\"":      "/b.json",
	} {
		lab.Equal(t, command, NextConfigs(command)[0].Path, want)
	}
}
