package cli

import (
	"cmp"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/finding"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/terminal"
	"safe-ipam/internal/text"
)

type statusResult struct {
	audit.Protection
	// DockerNetworks has an entry for each subnet of each network, whichever IPAM driver gave it.
	DockerNetworks []audit.NetworkState `json:"docker_networks"`
	DockerPools    audit.DockerPools    `json:"docker_pools,omitzero"`
	// Plugin is false if this command read the host by itself.
	Plugin bool `json:"plugin"`
	// Status is the driver's. It is read only for JSON and for --verbose.
	api.Status
}

func (c *cli) statusCommand() *cobra.Command {
	var verbose bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Say how this host stands, and list its networks",
		Long: `Say in one sentence how this host stands. Then list Docker's networks, each with its
project, subnet, addresses in use and state, and the room in Docker's own pools.

--verbose adds the safe-ipam driver's pools, the ranges that are in their way, and
the settings with their sources. The driver answers root, and by way of the agent
whoever may use Docker.`,
		Example: `  safe-ipam status
  safe-ipam status --verbose`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return c.status(cmd, verbose) },
	}
	cmd.Flags().BoolVarP(&verbose, "verbose", "v", false, "also show the driver's pools, obstacles and settings")
	return withSettings(c.withJSON(cmd), settings.Names())
}

func (c *cli) status(cmd *cobra.Command, verbose bool) error {
	collectRarely()
	given, err := c.ownSettings(cmd)
	if err != nil {
		return err
	}
	req := audit.Request{Given: given, Brief: true}
	_, _ = c.inform(cmd.Context(), &req)
	found, err := c.audit(cmd.Context(), c.auditSources(), req)
	if err != nil {
		return err
	}
	result := statusResult{
		Protection:     found.Protection,
		DockerNetworks: append([]audit.NetworkState{}, found.States...),
		DockerPools:    found.DockerPools,
	}
	if verbose || c.json {
		if result.Status, result.Plugin, err = c.driverStatus(cmd); err != nil {
			return err
		}
		result.NameNetworks(found.Seen.PluginSubnets())
		found.DriverProblems = result.Problems()
	}
	if found.Inconclusive && !found.DockerDown {
		c.notef("Docker cannot be reached, so networks are known only by their bridges")
	}
	return report(c, result, len(found.DriverProblems) == 0, func() {
		c.printStatus(result, found)
		if verbose {
			c.printDriverStatus(result)
		}
	})
}

func (c *cli) driverStatus(cmd *cobra.Command) (_ api.Status, reached bool, _ error) {
	advisor, reached, err := c.advisor(cmd)
	if err != nil {
		return api.Status{}, false, err
	}
	status, err := advisor.Status()
	return status, reached, err
}

func (c *cli) printStatus(s statusResult, found audit.Report) {
	c.printSummary(s.Protection)
	if s.Exposure != "" {
		c.stdout.Text("  ", "The cause: "+s.Exposure+".")
	}
	for _, problem := range found.DriverProblems {
		c.printf("")
		c.stdout.Paragraph(terminal.Bad.Span("PROBLEM: "), terminal.Plain.Span(problem))
	}
	c.printNetworks(s.DockerNetworks)
	c.printDockerPools(s.DockerPools)

	// The list may be longer than the screen, so the end says what to do.
	switch troubles := finding.Clauses(found.Findings); {
	case len(troubles) > 0:
		c.printf("")
		c.stdout.Item(terminal.Caution.Span("Look out:"), text.And(troubles)+". This says why, and prints the cure:")
		c.stdout.Command("safe-ipam doctor")
	case s.Exposure != "":
		c.printf("")
		c.printf("This protects the host, and shows its plan first:")
		c.stdout.Command("sudo safe-ipam protect")
	}
}

func (c *cli) printNetworks(networks []audit.NetworkState) {
	if len(networks) == 0 {
		return
	}
	var rows [][]terminal.Span
	for _, n := range networks {
		subnet, use := "-", "-"
		if n.Subnet.IsValid() {
			subnet = n.Subnet.String()
			use = strconv.Itoa(n.Used)
		}
		if n.Subnet.IsValid() && n.Capacity.BitLen() <= 32 { // Most IPv6 subnets have no end worth a column.
			use += " of " + n.Capacity.String()
		}
		if n.Overlay && n.Subnet.IsValid() {
			use += " here"
		}
		style := terminal.Bad
		switch n.State {
		case audit.StateOK:
			style = terminal.Good
		case api.NearlyFull:
			style = terminal.Caution
		}
		rows = append(rows, []terminal.Span{
			{Text: n.Name}, {Text: cmp.Or(n.Project, "-")}, {Text: subnet}, {Text: use}, style.Span(string(n.State)),
		})
	}
	c.printf("")
	c.stdout.Table("", []terminal.Column{
		{Title: "NETWORK", YieldsTo: 16}, {Title: "PROJECT", YieldsTo: 10}, {Title: "SUBNET"}, {Title: "ADDRESSES"}, {Title: "STATE"},
	}, rows)
}

func (c *cli) printDockerPools(p audit.DockerPools) {
	if len(p.Pools) == 0 {
		return
	}
	room := text.Count(p.Room, "more network")
	if p.Room >= audit.AmpleRoom {
		room = fmt.Sprintf("%d more networks at least", p.Room)
	}
	which := "its default pools"
	if !docker.AreDefaultPools(p.Pools) {
		which = "its pools, " + text.List(cidr.Bases(p.Pools))
	}
	c.printf("")
	c.stdout.Text("", fmt.Sprintf("Docker has room for %s in %s.", room, which))
}
