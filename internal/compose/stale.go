package compose

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/move"
)

// WithStalePins adds to a move, made or planned, a note on each pin that would bring the old subnet back.
func WithStalePins(ctx context.Context, r move.Result) move.Result {
	if r.Outcome == move.Planned || r.Outcome == move.Moved {
		r.Notes = append(r.Notes, StalePins(ctx, r.Labels, r.Subnets)...)
	}
	return r
}

// StalePins says which pins would bring a moved network's old subnets back. It takes labels as LoadDeployed does.
func StalePins(ctx context.Context, labels []map[string]string, shifts []cidr.Shift) (notes []string) {
	name := labels[0][docker.ComposeLabel+"project"]
	if name == "" || len(shifts) == 0 {
		return nil
	}
	deployed, err := LoadDeployed(ctx, labels)
	if err != nil {
		return []string{
			fmt.Sprintf("the files of Compose project %s cannot be read; "+
				"if one pins %s, remove the pin, or the next 'down' and 'up' brings it back", name, shifts[0].From),
		}
	}
	for _, shift := range shifts {
		if deployed.Pins(shift.From) {
			notes = append(notes, fmt.Sprintf("%s pins %s, so the next 'down' and 'up' brings it back; remove the pin, or make it %s",
				deployed.File, shift.From, shift.To))
		}
	}
	return notes
}

// A Deployed is a network that exists, as its project's files have it now.
type Deployed struct {
	Network
	// Options load the project.
	Options Options
}

// Pins reports whether the files give the network this subnet.
func (d Deployed) Pins(subnet netip.Prefix) bool {
	return slices.ContainsFunc(d.Written, func(s Subnet) bool { return s.Prefix() == subnet })
}

// LoadDeployed takes the labels of a network and then the labels of its containers, which alone name the project's files.
func LoadDeployed(ctx context.Context, labels []map[string]string) (Deployed, error) {
	const prefix = docker.ComposeLabel
	name := labels[0][prefix+"project"]
	key := labels[0][prefix+"network"]
	i := slices.IndexFunc(labels, func(l map[string]string) bool {
		return l[prefix+"project"] == name && l[prefix+"project.config_files"] != ""
	})
	if i < 0 {
		return Deployed{}, errors.New("no container names the project's files")
	}
	dir := labels[i][prefix+"project.working_dir"]
	files, ok := regularFiles(dir, labels[i][prefix+"project.config_files"])
	envFiles, envOK := regularFiles(dir, labels[i][prefix+"project.environment_file"])
	if !ok || !envOK {
		return Deployed{}, errors.New("one of the project's files is gone")
	}
	deployed := Deployed{Options: Options{Files: files, EnvFiles: envFiles, ProjectName: name, Dir: dir}}
	project, err := Load(ctx, deployed.Options)
	if err != nil {
		return Deployed{}, err
	}
	for _, n := range project.Networks {
		if n.Key == key {
			deployed.Network = n
		}
	}
	return deployed, nil
}

// regularFiles resolves a label's list. It may name standard input or a pipe, which must not be waited for.
func regularFiles(dir, list string) (paths []string, _ bool) {
	for _, path := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' }) {
		if !filepath.IsAbs(path) {
			path = filepath.Join(dir, path)
		}
		if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
			return nil, false
		}
		paths = append(paths, path)
	}
	return paths, true
}
