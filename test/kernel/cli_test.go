package kernel_test

import (
	"fmt"
	"strings"
	"testing"
	"unicode/utf8"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/compose"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/test/lab"
)

func TestHelpAndUsage(t *testing.T) {
	h := lanHost(t)
	for _, command := range []string{"serve", "pick", "check", "status", "doctor", "daemon-config", "repair", "version", "completion"} {
		h.CLI(command, "--help").Expect(t, 0, "Examples:", "safe-ipam "+command)
	}
	for line, want := range map[string]string{
		"frobnicate":                          "unknown command",
		"pick --sise 3":                       "see 'safe-ipam pick --help'",
		"pick --size 33":                      "from 1 to 32",
		"pick --pools 172.17.0.0/12":          "did you mean 172.16.0.0/12",
		"check":                               "either subnets or -f",
		"check 10.0.0/24":                     "did you mean 10.0.0.0/24",
		"check 10.0.0.0/24 --ipam-opt x=y":    "the options are",
		"daemon-config --write":               "--merge",
		"repair":                              "needs the plugin",
		"daemon-config --flags --merge /none": "flags",
	} {
		r := h.CLI(strings.Fields(line)...).Expect(t, 2, want)
		lab.Equal(t, "stdout of "+line, r.Stdout, "")
	}
	h.CLI("completion", "bash").Expect(t, 0, "__start_safe-ipam")
	h.CLI("version").Expect(t, 0, "safe-ipam devel (commit")
	lab.Equal(t, "version", lab.JSON[struct{ Version string }](t, h.CLI("version", "--json")).Version, "devel")
}

func TestPick(t *testing.T) {
	h := lanHost(t)
	h.IP("route add 10.72.0.0/16 dev tun0")
	lab.Equal(t, "alone", h.CLI("pick").Expect(t, 0).String(), "10.73.0.0/24")
	h.CLI("pick", "--socket", "/run/other.sock").Expect(t, 0, "plugin cannot be reached")
	lab.Equal(t, "without root", h.CLIAsNobody("pick", "--size", "20").Expect(t, 0, "could not read IPsec").Stdout, "10.73.0.0/20\n")
	lab.Equal(t, "IPv6", h.CLI("pick", "--ipv6", "--pools", "fd10::/48").Stdout, "fd10::/64\n")
	lab.Equal(t, "refused", h.CLI("pick", "--pools", "10.72.0.0/20").Expect(t, 1, "tun0", "IGNORE_ROUTES").Stdout, "")

	p := h.Serve("POOLS=10.200.0.0/16")
	pin(t, p, "")
	for range 2 { // It reserves nothing.
		r := h.CLI("pick", "--json").Expect(t, 0)
		lab.Equal(t, "from the plugin", lab.JSON[ipam.Verdict](t, r).Subnet.String()+r.Stderr, "10.200.1.0/24")
	}
	h.CLI("pick", "--pools", "10.9.0.0/16").Expect(t, 0, "10.9.0.0/24")
}

func TestCheckSubnets(t *testing.T) {
	h := lanHost(t)
	lab.Equal(t, "text", h.CLIAsNobody("check", "10.1.0.0/24").Expect(t, 0).Stdout, "ok: 10.1.0.0/24\n")
	h.CLI("check", "10.1.0.0/24", "10.1.0.0/16").Expect(t, 1, "error [pins-overlap]: subnet 10.1.0.0/16 overlaps 10.1.0.0/24")
	h.CLI("check", "192.168.1.0/24", "--ipam-opt", "network-driver=macvlan").Expect(t, 0)
	h.CLI("check", "198.51.100.0/24").Expect(t, 0, "warning [pin-risky]")
	h.CLI("check", "198.51.100.0/24", "--strict").Expect(t, 1)

	// The plugin and the command say the same, word for word.
	p := h.Serve()
	pin(t, p, "10.2.0.0/24")
	for _, subnet := range []string{"192.168.0.0/16", "10.2.0.0/16"} {
		_, err := p.Pin(subnet)
		report := lab.JSON[compose.Report](t, h.CLI("check", "--json", subnet).Expect(t, 1))
		lab.Equal(t, "message", report.Findings[0].Message, fmt.Sprint(err))
	}
}

func TestStatus(t *testing.T) {
	h := lanHost(t)
	h.IP("route add 10.1.4.0/22 dev tun0 table 52", "route add 10.1.12.0/23 dev tun1",
		"addr add fd12:3456:789a:bcde:f012:3456:789a:1/128 dev a-very-long-one nodad")
	h.CLIAsNobody("status", "--verbose").Expect(t, 0, "unknown without the plugin", "10.1.4.0/22 route tun0, table 52", "Could not be read")

	p := h.Serve("POOLS=10.1.0.0/20 base=fd00::/8,size=120", "EXCLUDE=10.1.8.0/23 "+strings.Repeat("172.30.0.0/16 ", 9))
	p.AwaitHint(t, "10.1.12.0/23")
	h.IP("link del tun1")
	address(t, p, pin(t, p, ""))
	pin(t, p, "10.9.0.0/24")
	pin(t, p, "fd99:1111:2222:3333:4444:5555::/96")

	r := h.CLIOnTerminal(80, "NO_COLOR=1", "status", "--verbose").Expect(t, 0,
		"10.1.0.0/20 in /24: 1 given out, 4 routed, 2 excluded, 2 remembered, 7 free [#...rrrrxx..mm..]",
		"networks 10.1.0.0/24 1 of 254 used", "left to drain 10.9.0.0/24 0 of 254 used", "Docker is not running")
	for line := range strings.SplitSeq(r.Stdout, "\n") {
		if utf8.RuneCountInString(line) > 80 || strings.Contains(line, "\x1b") {
			t.Errorf("not plain text in 80 columns: %q", line)
		}
	}
	lab.Contains(t, h.CLIOnTerminal(80, "NO_COLOR=", "status").Stdout, "\x1b[")
	lab.Omits(t, h.CLIOnTerminal(80, "NO_COLOR=", "status", "--json").Stdout+h.CLI("status", "--verbose").Stdout, "\x1b")
	status := lab.JSON[api.Status](t, h.CLI("status", "--json"))
	lab.Equal(t, "JSON", fmt.Sprint(status.Pools[0].Map, status.Pools[0].Free, status.Networks[1].Draining), "#...rrrrxx..mm..7 true")

	p.Shut()
	h.Serve("EXCLUDE=oops")
	h.CLI("status").Expect(t, 1, "PROBLEM: bad setting EXCLUDE")
}

func TestDoctorWithoutDocker(t *testing.T) {
	h := lanHost(t)
	h.CLIAsNobody("doctor").Expect(t, 2, "could not examine Docker's networks")
	h.IP("link add br-0123456789ab up type bridge", "addr add 192.168.0.1/16 dev br-0123456789ab")
	h.CLIAsNobody("doctor", "--probe", "x").Expect(t, 1, "[gateway-swallowed]", "safe-ipam move 0123456789ab", "the probe: it needs root")
	report := lab.JSON[audit.Report](t, h.CLI("doctor", "--json"))
	lab.Equal(t, "JSON", fmt.Sprint(len(report.Findings), report.Findings[0].Subnet, report.Complete), "2 192.168.0.0/16 false")
	lab.Equal(t, "the other finding", report.Findings[1].Code, codes.Unprotected)
}

func TestDaemonConfigTakesASmallerPoolOverACapturedOne(t *testing.T) {
	h := lanHost(t)
	h.IP("route add default dev tun0 table 52", "rule add pref 5270 lookup 52", "rule add pref 5269 to 10.75.0.0/20 lookup main")
	r := h.CLI("daemon-config", "--flags").Expect(t, 0, "--bip=10.75.0.1/24 --default-address-pool=base=10.75.0.0/20,size=24")
	lab.Omits(t, r.Stdout, "172.", "192.168.")
}
