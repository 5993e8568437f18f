package main

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/spf13/cobra"

	"safe-ipam/internal/daemonjson"
	"safe-ipam/internal/settings"
)

func (c *cli) daemonConfigCommand() *cobra.Command {
	var (
		merge        string
		flags, write bool
	)
	cmd := &cobra.Command{
		Use:   "daemon-config",
		Short: "Print safe dockerd settings for networks that name no driver",
		Long: `Print a bip and default-address-pools that this host does not use. They serve
docker0, and every network that does not name safe-ipam. Unlike the plugin's
choices they are made once, so run this while your VPNs are up.`,
		Example: `  safe-ipam daemon-config --merge /etc/docker/daemon.json
  dockerd $(safe-ipam daemon-config --flags)`,
		Args: func(cmd *cobra.Command, args []string) error {
			if write && (merge == "" || merge == "-") {
				return errors.New("--write needs --merge FILE")
			}
			return cobra.NoArgs(cmd, args)
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			file, err := c.daemonFile(merge)
			if err != nil {
				return err
			}
			advisor, _, err := c.advisor(cmd)
			if err != nil {
				return err
			}
			config, verdict, err := daemonjson.Choose(advisor)
			if err != nil {
				return err
			}
			if c.noteVerdict(verdict); !verdict.Accepted {
				return exit(exitFinding)
			}
			if flags {
				return report(c, config.Flags(), true, func() { c.printf("%s", strings.Join(config.Flags(), " ")) })
			}
			content, err := file.Merge(config)
			if err == nil && write {
				err = c.writeDaemonFile(file, merge, content)
			}
			if err == nil {
				_, err = c.stdout.Write(content)
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&flags, "flags", false, "print dockerd flags, for a Docker-in-Docker entrypoint")
	cmd.Flags().StringVar(&merge, "merge", "", "print this daemon.json `FILE` with the settings in it")
	cmd.Flags().BoolVar(&write, "write", false, "also replace that file, and keep the old one as FILE.bak")
	cmd.MarkFlagsMutuallyExclusive("flags", "merge")
	c.addJSONFlag(cmd)
	addSettingFlags(cmd, settings.Names())
	return cmd
}

func (c *cli) daemonFile(path string) (*daemonjson.File, error) {
	if path == "" {
		return &daemonjson.File{}, nil
	}
	file, err := daemonjson.Read(path)
	if errors.Is(err, fs.ErrNotExist) {
		c.notef("%s does not exist, so there is nothing to merge with", path)
		return file, nil
	}
	return file, err
}

func (c *cli) writeDaemonFile(file *daemonjson.File, path string, content []byte) error {
	backup, err := file.Replace(content)
	if err != nil {
		return fmt.Errorf("%s is unchanged: %w", path, err)
	}
	if backup != "" {
		c.notef("the old file is kept as %s", backup)
	}
	c.notef("wrote %s; restart Docker to apply it, and create existing networks again to move them", path)
	return nil
}
