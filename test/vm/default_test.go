package vm_test

import (
	"testing"

	"safe-ipam/test/lab"
)

// The default deployment, root under systemd, from its install to its removal. It is short, since .ci/run runs it.
func TestProtectUnderSystemd(t *testing.T) {
	vm := boot(t, current)
	before := vm.Run("dpkg -i " + current + ".deb >/dev/null;" + leftovers)

	vm.Try("safe-ipam protect --yes --exclude 172.18.0.0/16").Expect(t, 0, "done restart", "This host is protected.")
	lab.Equal(t, "the agent's service", vm.Run("systemctl is-active safe-ipam-agent"), "active")
	lab.Equal(t, "the plugins", vm.Run("docker plugin ls --format {{.Name}}"), lab.PluginName)
	lab.Equal(t, "a network that names no driver", vm.Run(nextSubnet), "172.19.0.0/24")

	// The service steers around the route and its /16, with no more rights than its unit grants.
	vm.Run("ip route add 172.19.1.0/24 via " + lab.RouterAddr)
	vm.Await("steering", "ip route show proto 213 | grep ^172.19")
	lab.Equal(t, "the next network", vm.Run(nextSubnet), "172.20.0.0/24")

	vm.Run("safe-ipam unprotect")
	lab.Equal(t, "what is left", vm.Run(leftovers), before)
}
