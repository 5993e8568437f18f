package references

import (
	"fmt"
	"net/netip"
	"testing"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/routes/host"
	"safe-ipam/test/lab"
)

func prefixes(list string) []netip.Prefix {
	parsed, _ := cidr.ParseList(list)
	return parsed
}

func TestRangesInAValue(t *testing.T) {
	for value, want := range map[string]string{
		"postgres://app:secret@172.17.0.1:5432/app": "[172.17.0.1/32]",
		"redis://172.18.0.2/0":                      "[172.18.0.2/32]",
		"localhost,172.16.0.0/12;10.0.0.1/8":        "[172.16.0.0/12 10.0.0.0/8]",
		"http://[fd00:1::5]:80/ fd00:2::/64":        "[fd00:1::5/128 fd00:2::/64]",
		"It is at 172.17.0.1.":                      "[172.17.0.1/32]",
		"web:fd00:1::5 conf:tcp:80:172.17.0.1:9000": "[fd00:1::5/128 172.17.0.1/32]",
		"1.172.17.0.1 12:30:00 1.2.3 300.1.1.1":     "[]",
	} {
		lab.Equal(t, value, fmt.Sprint(rangesIn(value)), want)
	}
}

func TestWhichReferencesMatter(t *testing.T) {
	rule := func(number int, shape, source string) host.FirewallRule {
		return host.FirewallRule{Table: "filter", Chain: "INPUT", Number: number, Shape: shape, Sources: prefixes(source)}
	}
	list := List{References: append(
		InFirewall([]host.FirewallRule{
			rule(1, "ssh", "172.16.0.0/12"),
			rule(2, "ssh", "10.0.0.0/8"),
			rule(3, "mail", "172.16.0.0/12"),
			rule(4, "mail", "172.18.9.9"),
		}),
		InContainers([]docker.ContainerSettings{
			{Name: "web\x1b", Env: []string{"DB=user:secret@172.18.0.2", "ALL=0.0.0.0/0", "LAN=192.168.1.1"}},
		})...,
	)}
	list.leaveOut(cidr.SetOf(prefixes("192.168.1.0/24")...))
	const variable = `the variable DB of container web\x1b names 172.18.0.2`
	for change, want := range map[[2]string]string{
		{"172.18.0.1", "172.19.0.0/24"}:            "[]",
		{"172.18.0.1 172.18.0.2", "172.19.0.0/24"}: "[" + variable + "]",
		{"172.18.0.1", "10.72.0.0/24"}:             "[rule 3 of the firewall's chain INPUT (table filter) names 172.16.0.0/12]",
		{"192.168.1.1", "172.19.0.0/24"}:           "[]",
	} {
		lab.Equal(t, fmt.Sprint(change), fmt.Sprint(list.LeftBehindBy(Change{Old: prefixes(change[0]), New: prefixes(change[1])})), want)
	}
	lab.Equal(t, "it names Docker's range", list.MayNameDockerRange(), true)
	lab.Equal(t, "an empty list does", List{}.MayNameDockerRange(), false)
	lab.Equal(t, "an unread one may", List{Unread: []string{"no"}}.MayNameDockerRange(), true)
}
