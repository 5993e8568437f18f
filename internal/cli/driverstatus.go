package cli

import (
	"cmp"
	"fmt"
	"math/big"
	"slices"
	"strings"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/terminal"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/routes/host"
)

// This file prints the part of status that is about the safe-ipam driver.

// maxRows bounds the lists of obstacles and hints. JSON has them all.
const maxRows = 20

func (c *cli) printDriverStatus(s statusResult) {
	c.printf("")
	c.printf("Pools    %c given out   %c routed   %c excluded   %c remembered   %c free",
		ipam.MarkGiven, ipam.MarkRouted, ipam.MarkExcluded, ipam.MarkRemembered, ipam.MarkFree)
	for _, p := range s.Pools {
		c.stdout.Text("  ", fmt.Sprintf("%s in /%d: %s", p.Base, p.Size, counts(p)))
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
	c.printSection("The driver's networks", current)
	if len(draining) > 0 {
		c.printSection("Outside the current pools: pinned, or left to drain", draining)
	}
	var obstacles, hints, values [][]string
	for _, o := range s.Obstacles {
		listed := o.Container && slices.ContainsFunc(s.Networks, func(n ipam.NetworkUse) bool { return n.Subnet == o.Prefix })
		if linkLocal := o.Kind == host.KindInterface && o.Link == ""; !listed && !linkLocal && o.Kind != host.KindAddress {
			obstacles = append(obstacles, []string{o.Prefix.String(), string(o.Kind), o.Source()})
		}
	}
	c.printSection("Obstacles", clip(obstacles, s.Omitted))
	for _, h := range s.Hints {
		hints = append(hints, []string{h.Prefix.String(), string(h.Kind), h.Seen.Format(time.DateOnly) + " " + h.Link})
	}
	c.printSection("Remembered", clip(hints, 0))
	parsed := map[settings.Name]string{
		settings.Pools:         list(s.Settings.Pools),
		settings.Exclude:       list(s.Settings.Exclude),
		settings.IgnoreRoutes:  list(s.Settings.IgnoreRoutes),
		settings.ExcludeFrom:   strings.Join(s.Settings.ExcludeFrom, ", "),
		settings.ExcludeExcept: list(s.Settings.ExcludeExcept),
		settings.Mode:          string(s.Settings.Mode),
		settings.AllowOverlap:  list(s.Settings.AllowOverlap), settings.LogLevel: s.Settings.LogLevel.String(),
	}
	for _, v := range s.Values {
		values = append(values, []string{string(v.Name), string(v.Source), cmp.Or(parsed[v.Name], v.Value, "-")})
	}
	c.printSection("Settings", values)
	if len(s.RangeFiles) > 0 {
		c.printSection("Range files", clip(fileRows(s.RangeFiles), 0))
	}
	if s.Version != "" {
		agent := "none"
		if s.Agent {
			agent = "connected"
		}
		c.printSection("Running", [][]string{{"driver", s.Version}, {"agent", agent}})
	}
	if len(s.Skipped) > 0 {
		c.printf("")
		c.printf("Could not be read")
	}
	for _, source := range s.Skipped {
		c.stdout.Text("  ", source)
	}
}

func fileRows(files []api.RangeFileUse) (rows [][]string) {
	for _, f := range files {
		about := f.Path
		if f.Problem != "" {
			about = "from before: " + f.Problem
		}
		rows = append(rows, []string{text.Count(f.Ranges, "range"), about})
		for _, note := range f.Notes {
			rows = append(rows, []string{"", note})
		}
	}
	return rows
}

func counts(p ipam.PoolUse) string {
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

func networkRow(n ipam.NetworkUse) []string {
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

// printSection prints a table with no header. Only its last column is wrapped, and a row of one cell spans them all.
func (c *cli) printSection(title string, rows [][]string) {
	c.printf("")
	c.stdout.Line(terminal.Strong.Span(title))
	if len(rows) == 0 {
		rows = [][]string{{"none"}}
	}
	var cells [][]terminal.Span
	for ; len(rows) > 0 && len(rows[0]) > 1; rows = rows[1:] {
		var row []terminal.Span
		for _, cell := range rows[0] {
			row = append(row, terminal.Plain.Span(cell))
		}
		cells = append(cells, row)
	}
	if len(cells) > 0 {
		columns := make([]terminal.Column, len(cells[0]))
		columns[len(columns)-1].YieldsTo = 16
		c.stdout.Table("  ", columns, cells)
	}
	for _, row := range rows {
		c.stdout.Text("  ", row[0])
	}
}
