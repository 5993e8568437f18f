package main

import (
	"cmp"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// The Makefile sets these through the linker.
var version, commit string

type buildInfo struct {
	Version  string `json:"version"`
	Commit   string `json:"commit"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

func currentBuild() buildInfo {
	var revision string
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, s := range info.Settings {
			if s.Key == "vcs.revision" {
				revision = s.Value
			}
		}
	}
	return buildInfo{cmp.Or(version, "devel"), cmp.Or(commit, revision, "unknown"), runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH}
}

func (c *cli) versionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "version",
		Short:   "Print the version and the commit",
		Example: "  safe-ipam version --json",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			b := currentBuild()
			return report(c, b, true, func() { c.printf("safe-ipam %s (commit %s, %s, %s)", b.Version, b.Commit, b.Go, b.Platform) })
		},
	}
	c.addJSONFlag(cmd)
	return cmd
}
