package engine_test

import (
	"encoding/json"
	"fmt"
	"net/url"
	"path/filepath"
	"strings"
	"testing"

	"safe-ipam/internal/audit"
	"safe-ipam/ipam/codes"
	"safe-ipam/test/lab"
)

// fetch returns what an address on the host serves, or nothing.
func fetch(d *lab.Docker, address string) string {
	return d.Try("busybox", "wget", "-Y", "off", "-qO-", "http://"+address).Stdout
}

func awaitMetrics(d *lab.Docker, address string, lines ...string) {
	d.T.Helper()
	for _, line := range append(lines, "safe_ipam_up 1") {
		lab.Await(d.T, line+" at "+address, func() bool { return strings.Contains(fetch(d, address+"/metrics"), line+"\n") })
	}
}

// startPrometheus scrapes the agent with the shipped rules, and returns a function that
// reports whether a query has a result.
func startPrometheus(d *lab.Docker) (holds func(query string) bool) {
	config := "global: {scrape_interval: 1s, evaluation_interval: 1s}\n" + snippet(d.T, "docs/monitoring.md", "Set up alerts", "yaml")
	config = strings.NewReplacer("/usr/share/safe-ipam", filepath.Join(lab.Root(d.T), "packaging"), "docker-host", "127.0.0.1").
		Replace(config)
	d.Start(d.Command("prometheus", "--config.file", lab.WriteFile(d.T, filepath.Join(d.Dir, "prometheus.yml"), config),
		"--storage.tsdb.path", "tsdb", "--web.listen-address", "127.0.0.1:9090")).AwaitLog("Server is ready")
	return func(query string) bool {
		return strings.Contains(fetch(d, "127.0.0.1:9090/api/v1/query?query="+url.QueryEscape(query)), `"value"`)
	}
}

func TestVPNOverABuiltInNetwork(t *testing.T) {
	d := unattended(t)
	typed(d, snippet(t, "docs/monitoring.md", "Set up alerts", "sh"))
	holds := startPrometheus(d)
	watch := d.Start(d.SafeIPAM("doctor", "--watch", "--json"))
	d.Docker("network create --subnet 10.50.0.0/24 legacy")
	lab.Await(t, "a first scrape", func() bool { return holds("safe_ipam_up == 1") })
	lab.Equal(t, "an alert on a healthy host", holds("ALERTS"), false)

	const firing = `ALERTS{alertname="SafeIPAMWarning", alertstate="firing", code="route-shadowed", network="legacy"}`
	lines := func() int { return strings.Count(d.Daemon.Log(), "network=legacy") }
	for round := range 2 {
		d.IP("route add 10.50.0.0/16 dev tun0")
		lab.Await(t, "the alert", func() bool { return holds(firing) })
		lab.Equal(t, "the metric", holds(`safe_ipam_findings{code="route-shadowed", severity="warning", network="legacy"} == 1`), true)
		d.Client().AwaitHint(t, "10.50.0.0/16")
		lab.Await(t, "the watch", func() bool { return strings.Count(watch.Log(), `"raised","code":"route-shadowed"`) == round+1 })
		lab.Equal(t, "lines in the log", lines(), 2*round+1)

		d.IP("route del 10.50.0.0/16 dev tun0")
		lab.Await(t, "the alert to end", func() bool { return !holds(firing) })
		lab.Await(t, "the watch", func() bool { return strings.Count(watch.Log(), `"cleared"`) == round+1 })
		lab.Equal(t, "lines in the log", lines(), 2*round+2)
	}
	lab.Contains(t, d.Daemon.Log(), "overlaps the route 10.50.0.0/16 (tun0)", "cleared: subnet 10.50.0.0/24")

	var events []string
	for line := range strings.Lines(watch.Log()) {
		var e audit.Event
		lab.Must(t, json.Unmarshal([]byte(line), &e))
		if e.Code != codes.Unprotected {
			events = append(events, fmt.Sprint(e.Change, " ", e.Code, " ", e.Network, " ", len(e.Remains)))
		}
	}
	lab.Equal(t, "events", strings.Join(events, ", "),
		strings.TrimSuffix(strings.Repeat("raised route-shadowed legacy 0, cleared route-shadowed legacy 1, ", 2), ", "))
	lab.Equal(t, "another path answers", fetch(d, "127.0.0.1:9477/SafeIPAM.Status") != "", false)

	// No event announces an IPsec policy.
	d.IP("xfrm policy add dir out dst 10.50.0.0/16 tmpl src " + lab.HostAddr + " dst " + lab.Beyond + " proto esp mode tunnel")
	d.Daemon.AwaitLog("the IPsec policy for 10.50.0.0/16")
}

func TestMetricsWithAndWithoutTheAgent(t *testing.T) {
	d, _ := bareDocker(t)
	d.InstallBoth("--metrics", "127.0.0.1:9477")
	const name = `a"b\c{d}`
	d.Docker("network create --ipam-driver safe-ipam --ipv6 --subnet 10.72.0.0/29", name)
	d.Docker("run --detach --network", name, lab.Image, "sleep", "999")
	d.TryDocker("network create --ipam-driver safe-ipam --subnet 192.168.0.0/16 lab").Expect(t, 1)
	d.CLI("set", "EXCLUDE=10.72.0.0/23").Expect(t, 0)
	want := []string{
		"safe_ipam_up 1", "safe_ipam_engine_up 1", "safe_ipam_guard_active 0", "safe_ipam_repairs_total 0",
		`safe_ipam_refusals_total{code="gateway-swallowed"} 1`, `safe_ipam_refusals_total{code="no-block"} 0`,
		`safe_ipam_pool_blocks{pool="10.72.0.0/13",state="given_out"} 1`, `safe_ipam_pool_blocks{pool="10.72.0.0/13",state="excluded"} 1`,
		`safe_ipam_network_addresses{network="a\"b\\c{d}",state="used"} 2`,
		`safe_ipam_network_addresses{network="a\"b\\c{d}",state="free"} 4`,
		`safe_ipam_findings{code="exclude-shadowed",network="a\"b\\c{d}",severity="warning"} 1`,
	}
	awaitMetrics(d, "127.0.0.1:9477", want...)
	printed := func() string {
		return typed(d, "safe-ipam metrics | tee metrics.txt", "promtool check metrics <metrics.txt")
	}
	lab.Contains(t, printed(), want...)

	d.Docker("plugin disable --force", lab.PluginName)
	lab.Await(t, "the driver to be missed", func() bool { return strings.Contains(printed(), `code="plugin-off"`) })
	lab.Contains(t, fetch(d, "127.0.0.1:9477/metrics"), "safe_ipam_up 0")
	d.Docker("plugin disable", lab.AgentName)
	lab.Contains(t, printed(), "safe_ipam_up 0")
	d.Docker("plugin enable", lab.PluginName)
	d.TryDocker("network create --ipam-driver safe-ipam --subnet 192.168.0.0/16 lab").Expect(t, 1)
	lab.Contains(t, printed(), want...)
}

func TestAlertRules(t *testing.T) {
	t.Parallel()
	lab.Contains(t, shell(t, lab.Root(t), "cd packaging; promtool check rules alerts.yml; promtool test rules alerts_test.yml"), "SUCCESS")
}
