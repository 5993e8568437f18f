package kernel_test

import (
	"fmt"
	"testing"

	"safe-ipam/test/lab"
)

func TestListsAddUp(t *testing.T) {
	h := lanHost(t)
	refuses := func(subnet string, args ...string) {
		t.Helper()
		h.CLI(append([]string{"check", subnet}, args...)...).Expect(t, 1, "EXCLUDE marks as in use")
	}
	h.Env = []string{"EXCLUDE=10.40.0.0/16"}
	for range 2 {
		for _, subnet := range []string{"10.20.1.0/24", "10.30.1.0/24", "10.40.1.0/24"} {
			refuses(subnet, "--exclude", "10.20.0.0/16", "--exclude", "10.30.0.0/16", "--exclude", "")
		}
		h.CLI("pick", "--pools", `[{"base": "10.40.0.0/24"}]`, "--pools", "10.9.0.0/24", "--pools", "10.8.0.0/24").
			Expect(t, 0, "10.9.0.0/24")
		if h.Try("test", "-e", h.StateDir()).Status != 0 {
			h.Serve("EXCLUDE=10.50.0.0/16")
		}
	}
	refuses("10.50.1.0/24", "--exclude", "10.20.0.0/16")
	h.CLI("check", "10.20.1.0/24").Expect(t, 0) // A command's lists are its own.

	h.CLI("set", "EXCLUDE=10.60.0.0/16", "EXCLUDE=10.61.0.0/16").Expect(t, 0, "EXCLUDE is 10.60.0.0/16,10.61.0.0/16")
	h.CLI("set", "EXCLUDE=").Expect(t, 0, "EXCLUDE is cleared", "set 'EXCLUDE=10.60.0.0/16,10.61.0.0/16'")
}

func TestDaemonConfigTakesAFlagBesideThePlugin(t *testing.T) {
	h := lanHost(t)
	h.IP("link add docker0 up type bridge", "addr add 172.17.0.1/16 dev docker0")
	h.Serve()
	lab.Omits(t, h.CLI("daemon-config", "--exclude", "172.17.0.0/16", "--merge", h.Dir+"/daemon.json", "--write").Expect(t, 0, `"bip"`).
		Stdout, "172.17.")
}

func TestAnotherProgramsVariableIsNotOurs(t *testing.T) {
	h := lanHost(t)
	h.Env = []string{"EXCLUDE=node_modules"}
	h.CLI("check", "10.20.1.0/24").Expect(t, 0, "another program's")
	h.Env = append(h.Env, "SAFE_IPAM_EXCLUDE=10.20.0.0/16")
	h.CLI("check", "10.20.1.0/24").Expect(t, 1, "EXCLUDE")
	for _, slip := range []string{"EXCLUDE=10.20.0.0/61", "SAFE_IPAM_EXCLUDE=node_modules"} {
		h.Env = []string{slip}
		h.CLI("check", "10.20.1.0/24").Expect(t, 2, "bad setting EXCLUDE")
	}
}

func TestASetOfTenThousandEdits(t *testing.T) {
	h := lanHost(t)
	p, args := h.Serve(), []string{"set"}
	for i := range 10_000 {
		args = append(args, fmt.Sprintf("EXCLUDE+=10.%d.%d.0/24", i>>8, i&255))
	}
	lab.Equal(t, "exit status", h.CLI(args...).Status, 0)
	_, err := p.Pin("10.39.15.0/24")
	refused(t, err, "EXCLUDE")
}
