// Package repin is check --fix. It moves a Compose project's pins that do not fit this host, and every mention of their
// addresses, by the smallest change that is local: variables in the env file, and an override for what the
// variables do not reach.
//
// No edit is trusted. Each is loaded as a draft, the way Compose would load it, and the next step works on what comes out.
package repin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/compose"
	"safe-ipam/internal/references"
	"safe-ipam/ipam/codes"
)

// A Plan is the change that makes a project fit.
type Plan struct {
	Moves []Move `json:"moves"`
	Files []File `json:"files"`
	// Left holds the mentions of the old subnets that are not changed.
	Left []Mention `json:"left"`
	// Notes say what else there is to know or to do.
	Notes   []string `json:"notes,omitempty"`
	Written bool     `json:"written"`
	// Fixed is the project with the change.
	Fixed *compose.Project `json:"-"`
}

// A Move gives one of a network's pins another subnet.
type Move struct {
	// Network is its key in the files.
	Network string `json:"network"`
	cidr.Shift
}

// A Change replaces an address at one place. It holds nothing else of the value there, which may be a secret.
type Change struct {
	Place string `json:"place"`
	From  string `json:"from"`
	To    string `json:"to"`
}

// A Host is where the project is to run.
type Host struct {
	compose.Site
	// References returns the references of the host's firewall and containers.
	References func() references.List
}

// A planner works towards a plan, one draft after another.
type planner struct {
	Plan
	host Host
	// original is the project as it is, and Fixed as it would be with Files.
	original *compose.Project
	shifter  shifter
	// leftAt holds the index in Left of each mention, by its text.
	leftAt map[string]int
}

// Prepare plans the moves for the pins that a check has found no other cure for. It writes nothing.
func Prepare(ctx context.Context, project *compose.Project, report compose.Report, host Host) (Plan, error) {
	p := &planner{Plan: Plan{Moves: []Move{}, Files: []File{}, Left: []Mention{}, Fixed: project}, host: host, original: project}
	misfits := slices.DeleteFunc(slices.Clone(report.Subnets), func(j compose.Judged) bool { return !j.Repin })
	if len(misfits) == 0 {
		return p.Plan, nil
	}
	model, err := project.Source.Model()
	if err != nil {
		return Plan{}, err
	}
	if err := p.chooseMoves(misfits, model); err != nil {
		return Plan{}, err
	}
	p.shifter = newShifter(p.Moves, model)
	if err := p.editVariables(ctx); err != nil {
		return Plan{}, err
	}
	if err := p.addOverride(ctx); err != nil {
		return Plan{}, err
	}
	if model, err = p.Fixed.Source.Model(); err != nil {
		return Plan{}, err
	}
	if _, changes := p.override(model); len(changes) > 0 || !p.hasMoved(p.Fixed, true) {
		return Plan{}, codes.Refuse(codes.Declined,
			"an override does not move the pin of this project, so nothing was changed; make %s %s by hand", p.Moves[0].From, p.Moves[0].To)
	}
	p.listLeft(model)
	return p.Plan, nil
}

// load returns the project as it would be with some more files.
func (p *planner) load(ctx context.Context, more ...File) (*compose.Project, error) {
	source := p.original.Source
	opts := compose.Options{
		Files:       slices.Clone(source.Files),
		EnvFiles:    slices.Clone(source.EnvFiles),
		ProjectName: source.Options.ProjectName,
		Dir:         source.Dir,
		Drafts:      map[string][]byte{},
	}
	for _, f := range slices.Concat(p.Files, more) {
		opts.Drafts[f.Path] = f.content
		list := &opts.EnvFiles
		if f.isOverride {
			list = &opts.Files
		}
		if !slices.Contains(*list, f.Path) {
			*list = append(*list, f.Path)
		}
	}
	return compose.Load(ctx, opts)
}

// hasMoved reports whether a draft has each pin at its new subnet, or else, unless all must have moved, at its old one.
func (p *planner) hasMoved(draft *compose.Project, all bool) bool {
	return slices.EqualFunc(p.original.Networks, draft.Networks, func(old, now compose.Network) bool {
		return slices.EqualFunc(old.Written, now.Written, func(was, is compose.Subnet) bool {
			i := slices.IndexFunc(p.Moves, func(m Move) bool { return m.Network == old.Key && m.From == was.Prefix() })
			hasMoved := i >= 0 && is.Prefix() == p.Moves[i].To
			mayStay := i < 0 || !all
			return hasMoved || mayStay && is.Subnet == was.Subnet
		})
	})
}

// Write carries the plan out. If one file cannot be written, the others are put back.
func (p *Plan) Write() error {
	for i, f := range p.Files {
		err := f.write()
		if err == nil {
			continue
		}
		for _, written := range p.Files[:i] {
			if undoErr := written.undo(); undoErr != nil {
				return errors.Join(err, fmt.Errorf("%s is changed, and could not be put back: %w", written.Path, undoErr))
			}
		}
		if errors.Is(err, os.ErrPermission) {
			return fmt.Errorf("%s cannot be written, so nothing was changed; run this as its owner, or with sudo", f.Path)
		}
		return fmt.Errorf("%w; nothing was changed", err)
	}
	p.Written = len(p.Files) > 0
	return nil
}

func sortedKeys[V any](m map[string]V) []string {
	return slices.Sorted(maps.Keys(m))
}
