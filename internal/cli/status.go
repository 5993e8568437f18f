package cli

import (
	"cmp"
	"fmt"
	"math/big"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/routes/host"
)

type statusResult struct {
	audit.Protection
	// Plugin is false if this command read the host by itself.
	Plugin bool `json:"plugin"`
	api.Status
}

func (c *cli) statusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Say whether this host is protected, and show its pools and networks",
		Long: `Say whether this host is protected. Then show a map of each pool, the networks with
their address use, the ranges that are in the way, and the settings with their
sources. The plugin answers root, and by way of the agent whoever may use Docker.`,
		Example: "  safe-ipam status",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			advisor, reached, err := c.advisor(cmd)
			if err != nil {
				return err
			}
			status, err := advisor.Status()
			if err != nil {
				return err
			}
			if len(status.Networks) > 0 {
				networks, err := c.networks(cmd.Context())
				if err != nil {
					c.notef("Docker cannot be reached, so networks have no names here: %v", err)
				}
				nameNetworks(status, networks)
			}
			opts := audit.Options{Socket: c.socket, Engine: c.target, Sampled: true, Leaks: audit.NoLeaks}
			opts.Given = c.given
			_, _ = c.inform(cmd.Context(), &opts)
			found, err := c.audit(cmd.Context(), opts)
			if err != nil {
				return err
			}
			result := statusResult{found.Protection, reached, status}
			return report(c, result, len(status.Problems()) == 0, func() { c.printStatus(result) })
		},
	}
	return withSettings(c.withJSON(cmd), settings.Names())
}

func nameNetworks(status api.Status, networks docker.Networks) {
	var bridges []host.Address
	for _, o := range status.Obstacles {
		if o.Kind == host.KindInterface {
			bridges = append(bridges, host.Address{Subnet: o.Prefix, Link: o.Link})
		}
	}
	subnets := networks.PluginSubnets()
	for i, s := range subnets {
		subnets[i] = s.Completed(bridges)
	}
	status.NameNetworks(subnets)
}

const (
	columns = 80
	// maxRows bounds the lists of obstacles and hints. JSON has them all.
	maxRows = 20
)

func (c *cli) printStatus(s statusResult) {
	if c.printProtection(s.Protection); s.Exposure != "" {
		c.wrap("  ", "The cause: "+s.Exposure+".")
	}
	c.printf("")
	for _, problem := range s.Problems() {
		c.wrap("PROBLEM: ", problem)
		c.printf("")
	}
	c.printf("Pools    %c given out   %c routed   %c excluded   %c remembered   %c free",
		api.MarkGiven, api.MarkRouted, api.MarkExcluded, api.MarkRemembered, api.MarkFree)
	for _, p := range s.Pools {
		c.wrap("  ", fmt.Sprintf("%s in /%d: %s", p.Base, p.Size, counts(p)))
		c.printf("    [%s]", p.Map)
	}

	var current, draining [][]string
	for _, n := range s.Networks {
		if n.Draining {
			draining = append(draining, networkRow(n))
		} else {
			current = append(current, networkRow(n))
		}
	}
	if !s.Plugin {
		current = [][]string{{"unknown without the plugin"}}
	}
	c.table("Networks", current)
	if len(draining) > 0 {
		c.table("Outside the current pools: pinned, or left to drain", draining)
	}
	var obstacles, hints, values [][]string
	for _, o := range s.Obstacles {
		listed := o.Container && slices.ContainsFunc(s.Networks, func(n api.NetworkUse) bool { return n.Subnet == o.Prefix })
		if linkLocal := o.Kind == host.KindInterface && o.Link == ""; !listed && !linkLocal && o.Kind != host.KindAddress {
			obstacles = append(obstacles, []string{o.Prefix.String(), string(o.Kind), o.Source()})
		}
	}
	c.table("Obstacles", clip(obstacles, s.Omitted))
	for _, h := range s.Hints {
		hints = append(hints, []string{h.Prefix.String(), string(h.Kind), h.Seen.Format(time.DateOnly) + " " + h.Link})
	}
	c.table("Remembered", clip(hints, 0))
	parsed := map[settings.Name]string{
		settings.Pools: list(s.Settings.Pools), settings.Exclude: list(s.Settings.Exclude), settings.IgnoreRoutes: list(s.Settings.IgnoreRoutes),
		settings.ExcludeFrom: strings.Join(s.Settings.ExcludeFrom, ", "), settings.ExcludeExcept: list(s.Settings.ExcludeExcept), settings.Mode: string(s.Settings.Mode),
		settings.AllowOverlap: list(s.Settings.AllowOverlap), settings.LogLevel: s.Settings.LogLevel.String(),
	}
	for _, v := range s.Values {
		values = append(values, []string{string(v.Name), string(v.Source), cmp.Or(parsed[v.Name], v.Value, "-")})
	}
	c.table("Settings", values)
	if len(s.RangeFiles) > 0 {
		c.table("Range files", clip(fileRows(s.RangeFiles), 0))
	}
	if s.Version != "" {
		c.table("Running", [][]string{{"driver", s.Version}, {"agent", map[bool]string{true: "connected", false: "none"}[s.Agent]}})
	}
	if len(s.Skipped) > 0 {
		c.printf("")
		c.printf("Could not be read")
	}
	for _, source := range s.Skipped {
		c.wrap("  ", source)
	}
}

func fileRows(files []api.RangeFileUse) (rows [][]string) {
	for _, f := range files {
		about := f.Path
		if f.LeftOut > 0 {
			about += fmt.Sprintf(", less %d that would shut everything", f.LeftOut)
		}
		if f.Problem != "" {
			about = "from before: " + f.Problem
		}
		rows = append(rows, []string{text.Count(f.Ranges, "range"), about})
	}
	return rows
}

func counts(p api.PoolUse) string {
	var parts []string
	for i, n := range []*big.Int{p.Given, p.Routed, p.Excluded, p.Remembered} {
		if n.Sign() > 0 {
			parts = append(parts, number(n)+" "+[]string{"given out", "routed", "excluded", "remembered"}[i])
		}
	}
	return strings.Join(append(parts, number(p.Free)+" free"), ", ")
}

// number shortens the counts that IPv6 brings.
func number(n *big.Int) string {
	if n.BitLen() > 32 {
		return fmt.Sprintf("%.2g", new(big.Float).SetInt(n))
	}
	return n.String()
}

func list[T fmt.Stringer](items []T) string {
	return cmp.Or(strings.Trim(fmt.Sprint(items), "[]"), "-")
}

func networkRow(n api.NetworkUse) []string {
	names := cmp.Or(strings.Join(n.Names, ", "), "(no name known)")
	if n.Range != n.Subnet {
		names += " (range " + n.Range.String() + ")"
	}
	if n.ClusterWide {
		names += " (overlay, on all nodes)"
	} else if n.Overlay {
		names += " (overlay, on this node)"
	}
	return []string{n.Subnet.String(), fmt.Sprintf("%d of %s used", n.Used, number(n.Capacity)), names}
}

func clip(rows [][]string, omitted int) [][]string {
	if more := max(len(rows)-maxRows, 0) + omitted; more > 0 {
		return append(rows[:min(len(rows), maxRows)], []string{fmt.Sprintf("and %d more", more)})
	}
	return rows
}

// table aligns all but the last cell of each row, and wraps that one.
func (c *cli) table(title string, rows [][]string) {
	c.printf("")
	c.printf("%s", title)
	if len(rows) == 0 {
		c.printf("  none")
	}
	var leads strings.Builder
	aligner := tabwriter.NewWriter(&leads, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		_, _ = fmt.Fprintln(aligner, strings.Join(append(slices.Clone(row[:len(row)-1]), ""), "\t"))
	}
	_ = aligner.Flush()
	for i, lead := range strings.Split(leads.String(), "\n")[:len(rows)] {
		c.wrap("  "+lead, rows[i][len(rows[i])-1])
	}
}

// wrap prints s after lead, and goes on below it where the line is full.
func (c *cli) wrap(lead, s string) {
	for _, line := range text.Wrap(text.Plain(s), max(columns-len(lead), 1)) {
		c.printf("%s", strings.TrimRight(lead+line, " "))
		lead = strings.Repeat(" ", len(lead))
	}
}
