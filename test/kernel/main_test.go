// Package kernel_test runs the safe-ipam binary against a real kernel, in
// throwaway namespaces, and plays dockerd's part itself.
package kernel_test

import (
	"os"
	"strings"
	"testing"

	"safe-ipam/test/lab"
)

func TestMain(m *testing.M) {
	os.Exit(lab.Kernel.Test(m.Run))
}

// lanHost returns a host on an ordinary LAN, with nothing behind its gateway.
func lanHost(t *testing.T) *lab.Host {
	t.Parallel()
	h := lab.NewHost(t)
	h.IP("addr add 192.168.1.20/24 dev eth0", "route add default via 192.168.1.1")
	return h
}

func pin(t *testing.T, p *lab.Plugin, subnet string) string {
	t.Helper()
	id, err := p.Pin(subnet)
	lab.Must(t, err)
	return id
}

// subnetOf returns the subnet that a pool's id names.
func subnetOf(id string) string {
	subnet, _, _ := strings.Cut(id, "#")
	return subnet
}

func address(t *testing.T, p *lab.Plugin, id string) string {
	t.Helper()
	addr, err := p.RequestAddress(id, "")
	lab.Must(t, err)
	return addr
}

func refused(t *testing.T, err error, parts ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("accepted, want a refusal with %q", parts)
	}
	if strings.Contains(err.Error(), "\n") {
		t.Errorf("the refusal is not one line: %q", err)
	}
	lab.Contains(t, err.Error(), parts...)
}
