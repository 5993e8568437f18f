package main

import (
	"os"

	"github.com/spf13/cobra"

	"safe-ipam/internal/settings"
)

func addSettingFlags(cmd *cobra.Command, names []settings.Name) {
	for _, name := range names {
		cmd.Flags().String(name.Flag(), "", name.Description()+" [$"+string(name)+"]")
	}
}

// startSettings takes each setting from its flag, or else from the environment.
func startSettings(cmd *cobra.Command, names []settings.Name) settings.Start {
	start := settings.Start{Values: settings.Raw{}}
	for _, name := range names {
		if start.Values[name] = os.Getenv(string(name)); cmd.Flags().Changed(name.Flag()) {
			start.Values[name] = cmd.Flags().Lookup(name.Flag()).Value.String()
			start.Flagged = append(start.Flagged, name)
		}
	}
	return start
}

// ownSettings returns the settings for a command that reads the host itself.
func ownSettings(cmd *cobra.Command) (settings.Start, error) {
	start := startSettings(cmd, settings.Names())
	delete(start.Values, settings.LogLevel) // Nothing is logged, and other programs use this name.
	return start, settings.Parse(start.Values).Err
}
