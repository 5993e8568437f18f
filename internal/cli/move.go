package cli

import (
	"errors"
	"io"
	"maps"
	"net/netip"
	"slices"

	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"

	"safe-ipam/internal/audit"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/compose"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/move"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/terminal"
	"safe-ipam/ipam"
)

func (c *cli) moveCommand() *cobra.Command {
	var (
		req       move.Request
		subnets   []string
		colliding bool
	)
	cmd := &cobra.Command{
		Use:   "move {NETWORK... | --colliding}",
		Short: "Give a network a safe subnet while its containers run",
		Long: `Give a bridge network of any IPAM driver a safe subnet. It keeps its name, labels
and options. Its containers keep running, and keep their aliases and published
ports, but lose their open connections on it. One that is nearly full gets more room.

A move that fails is undone. One that is killed is finished by running it again.`,
		Example: `  safe-ipam move --colliding --dry-run
  safe-ipam move myapp_default
  safe-ipam move --subnet 10.80.0.0/16 --renumber backend`,
		Args: func(_ *cobra.Command, networks []string) (err error) {
			switch {
			case (len(networks) > 0) == colliding:
				return errors.New("give either networks or --colliding")
			case len(subnets) > 0 && len(networks) != 1:
				return errors.New("--subnet is for one network, given by name")
			}
			req.Subnets, err = oneOfEachFamily(subnets)
			return err
		},
		RunE: interruptible(func(cmd *cobra.Command, networks []string) error {
			results, err := c.move(cmd, req, networks)
			if err != nil {
				return err
			}
			has := func(outcomes ...move.Outcome) bool {
				return slices.ContainsFunc(results, func(r move.Result) bool { return slices.Contains(outcomes, r.Outcome) })
			}
			err = report(c, struct {
				Moves []move.Result `json:"moves"`
			}{results}, !has(move.Refused), func() { c.printMoves(results) })
			if has(move.Failed, move.Stuck) {
				return exit(exitTrouble)
			}
			return err
		}),
	}
	cmd.Flags().BoolVar(&colliding, "colliding", false, "move every network that doctor finds to collide")
	cmd.Flags().StringArrayVar(&subnets, "subnet", nil, "move to this `CIDR`; may be given once for each family")
	cmd.Flags().BoolVar(&req.Adopt, "adopt", false, "also make safe-ipam its IPAM driver")
	cmd.Flags().BoolVar(&req.Renumber, "renumber", false, "move fixed addresses too, each to the same offset")
	cmd.Flags().BoolVar(&req.DryRun, "dry-run", false, "say what would be done, and change nothing")
	return withSettings(c.withJSON(cmd), settings.Names())
}

func oneOfEachFamily(given []string) (subnets []netip.Prefix, _ error) {
	for _, s := range given {
		if _, err := ipam.ParsePin(ipam.Pin{Subnet: s}); err != nil {
			return nil, err
		}
		subnet, err := cidr.ParseSubnet(s)
		if err != nil || subnet.Addr().IsUnspecified() || slices.ContainsFunc(subnets, func(p netip.Prefix) bool {
			return p.Addr().Is4() == subnet.Addr().Is4()
		}) {
			return nil, errors.New(
				"--subnet takes one subnet of each family, such as 10.80.0.0/16; 'safe-ipam pick --size N' prints a free one")
		}
		subnets = append(subnets, subnet)
	}
	return subnets, nil
}

// move moves the networks, or else the networks that collide.
func (c *cli) move(cmd *cobra.Command, req move.Request, networks []string) ([]move.Result, error) {
	ctx := cmd.Context()
	if err := c.target.Elsewhere(); err != nil {
		return nil, err
	}
	given, err := c.ownSettings(cmd)
	if err != nil {
		return nil, err
	}
	engine, err := docker.Connect(ctx, c.target)
	if err != nil {
		return nil, err
	}
	defer engine.Close()
	advisor, _, err := c.chooser(cmd)
	if err != nil {
		return nil, err
	}
	sources := audit.Sources{Socket: c.socket, Engine: c.target, Docker: engine, Leaks: audit.NoLeaks}
	found, err := c.audit(ctx, sources, audit.Request{Given: given})
	if err != nil {
		return nil, err
	}
	colliding := move.Colliding(found.Findings)
	if len(networks) == 0 {
		c.noteEach("could not examine ", found.Skipped...)
		networks = slices.Sorted(maps.Keys(colliding))
	}

	progress := c.startProgress()
	defer progress.end()
	mover := &move.Mover{Docker: engine, Advisor: advisor, Taken: c.untold, Progress: progress.say}
	results := []move.Result{}
	leave := move.Suspected(found.Findings)
	maps.Copy(leave, colliding)
	for _, name := range networks {
		req.Network = name
		req.Leave = leave[name]
		req.Resolvers = found.Resolvers
		results = append(results, mover.Move(ctx, req))
	}
	logrus.SetOutput(io.Discard) // What compose-go has to say of the files is beside the point.
	for i, result := range results {
		result.Problem = found.Seen.BridgeNamer()(result.Problem)
		results[i] = compose.WithStalePins(ctx, result)
	}
	return results, nil
}

func (c *cli) printMoves(results []move.Result) {
	if len(results) == 0 {
		c.printOK("no network collides")
	}
	for _, r := range results {
		lead := terminal.Bad.Span(string(r.Outcome) + ":")
		if r.Problem == "" {
			lead = terminal.Good.Span("ok:")
		}
		c.stdout.Item(lead, place("", r.Network)+r.String())
		for _, note := range r.Notes {
			c.stdout.Text("    ", note)
		}
	}
}
