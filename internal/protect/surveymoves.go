package protect

import (
	"context"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/prometheus/procfs"

	"safe-ipam/internal/api"
	"safe-ipam/internal/compose"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/move"
	"safe-ipam/routes/host"
)

// scope lists the subnets that the move leaves, and the containers that feel it. It goes to the subnets that were shown.
func (m plannedMove) scope() []string {
	scope := append([]string{m.Network}, m.Members...)
	for _, shift := range m.Subnets {
		scope = append(scope, shift.From.String())
	}
	return scope
}

// A plannedMove is the dry run for a network that collides.
type plannedMove struct {
	move.Result
	request        move.Request
	finding        api.Finding
	carriesSession bool
}

// A swarmBridge says what keeps a docker_gwbridge that collides from being moved like any other network.
type swarmBridge int

const (
	unhindered  swarmBridge = iota
	onlyIngress             // dockerd joins that to it again only when it starts.
	inUse
)

func (s *session) mover() *move.Mover {
	return &move.Mover{Docker: s.engine, Advisor: s.advisor, Taken: slices.Clone(s.config.next.Docker0), Progress: s.Progress}
}

func (s *session) surveyMoves(ctx context.Context) error {
	colliding := move.Colliding(s.report.Findings)
	mover := s.mover()
	ends := sshClients()
	delete(colliding, "bridge") // Only dockerd's settings move that.
	for _, name := range slices.Sorted(maps.Keys(colliding)) {
		m := plannedMove{
			request: move.Request{
				Network:     name,
				Leave:       colliding[name],
				Resolvers:   s.report.Resolvers,
				SwarmBridge: name == host.SwarmBridge,
				DryRun:      true,
			},
		}
		m.finding = s.report.Findings[slices.IndexFunc(s.report.Findings, func(f api.Finding) bool {
			return f.Network == name && move.Collides(f)
		})]
		for _, n := range s.report.Seen.Named(name) {
			for _, subnet := range n.Subnets {
				m.carriesSession = m.carriesSession || slices.ContainsFunc(ends, func(end netip.Addr) bool {
					return slices.Contains(subnet.InUse, end)
				})
			}
			if m.request.SwarmBridge {
				if err := s.surveySwarmBridge(ctx, n); err != nil {
					return err
				}
			}
		}
		if !m.request.SwarmBridge || s.moves.swarmBridge == unhindered {
			m.Result = compose.WithStalePins(ctx, mover.Move(ctx, m.request))
			s.moves.planned = append(s.moves.planned, m)
		}
	}
	return nil
}

const ingressEndpoint = "gateway_ingress-sbox"

func (s *session) surveySwarmBridge(ctx context.Context, n docker.Network) error {
	n, err := s.engine.InspectNetwork(ctx, n.ID)
	if s.info.InSwarm() {
		s.moves.swarmBridge = onlyIngress
	}
	for _, endpoint := range n.Containers {
		if endpoint.Name != ingressEndpoint {
			s.moves.swarmBridge = inUse
		}
	}
	return err
}

// sshClients returns the far ends of the SSH sessions that this process runs in.
// sudo drops their variable, so it asks each ancestor.
func sshClients() (ends []netip.Addr) {
	for pid := os.Getpid(); pid > 0; {
		process, err := procfs.NewProc(pid)
		if err != nil {
			break
		}
		env, _ := process.Environ()
		for _, variable := range env {
			if value, found := strings.CutPrefix(variable, "SSH_CONNECTION="); found {
				client, _, _ := strings.Cut(value, " ")
				addr, _ := netip.ParseAddr(client)
				ends = append(ends, addr.Unmap())
			}
		}
		stat, _ := process.Stat()
		pid = stat.PPID
	}
	return ends
}
