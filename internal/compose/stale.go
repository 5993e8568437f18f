package compose

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/move"
	"safe-ipam/ipam/ranges"
)

// WithStalePins adds to a move, made or planned, a note on each pin that would bring the old subnet back.
func WithStalePins(ctx context.Context, r move.Result) move.Result {
	if r.Outcome == move.Planned || r.Outcome == move.Moved {
		r.Notes = append(r.Notes, StalePins(ctx, r.Labels, r.Subnets)...)
	}
	return r
}

// StalePins says which pins would bring a moved network's old subnets back. It takes the labels of
// the network and then those of its containers, which alone name the project's files.
func StalePins(ctx context.Context, labels []map[string]string, shifts []ranges.Shift) (notes []string) {
	const prefix = docker.ComposeLabel
	name, key := labels[0][prefix+"project"], labels[0][prefix+"network"]
	if name == "" || len(shifts) == 0 {
		return nil
	}
	unknown := []string{fmt.Sprintf("the files of Compose project %s cannot be read; if one pins %s, remove the pin, or the next 'down' and 'up' brings it back", name, shifts[0].From)}
	i := slices.IndexFunc(labels, func(l map[string]string) bool {
		return l[prefix+"project"] == name && l[prefix+"project.config_files"] != ""
	})
	if i < 0 {
		return unknown
	}
	dir := labels[i][prefix+"project.working_dir"]
	files, ok := regularFiles(dir, labels[i][prefix+"project.config_files"])
	envFiles, envOK := regularFiles(dir, labels[i][prefix+"project.environment_file"])
	if !ok || !envOK {
		return unknown
	}
	project, err := Load(ctx, Options{Files: files, EnvFiles: envFiles, ProjectName: name, Dir: dir})
	if err != nil {
		return unknown
	}
	for _, n := range project.Networks {
		for _, s := range n.Written {
			pin, _ := netip.ParsePrefix(s.Subnet)
			if i := slices.IndexFunc(shifts, func(shift ranges.Shift) bool { return shift.From == pin.Masked() }); i >= 0 && n.Key == key {
				notes = append(notes, fmt.Sprintf("%s pins %s, so the next 'down' and 'up' brings it back; remove the pin, or make it %s", n.File, pin, shifts[i].To))
			}
		}
	}
	return notes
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
