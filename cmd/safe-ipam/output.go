package main

import (
	"encoding/json"
	"fmt"

	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/text"
)

// printf writes one line of the result. Names and values come from users and
// from the engine, so nothing in the line can drive the terminal.
func (c *cli) printf(format string, args ...any) {
	_, _ = fmt.Fprintln(c.stdout, text.Plain(fmt.Sprintf(format, args...)))
}

// notef writes one line of diagnostics.
func (c *cli) notef(format string, args ...any) {
	_, _ = fmt.Fprintln(c.stderr, "safe-ipam:", text.Plain(fmt.Sprintf(format, args...)))
}

func (c *cli) addJSONFlag(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&c.json, "json", false, "print JSON")
}

// report prints a result as JSON if that was asked for, and else as text. The
// command then exits with 1 unless the result is fine.
func report[Result any](c *cli, result Result, fine bool, asText func()) error {
	if c.json {
		encoder := json.NewEncoder(c.stdout)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		if err := encoder.Encode(result); err != nil {
			return err
		}
	} else {
		asText()
	}
	if !fine {
		return exit(exitFinding)
	}
	return nil
}

func (c *cli) printFindings(findings []api.Finding) {
	for _, f := range findings {
		c.printFinding("", f)
	}
}

func (c *cli) printFinding(lead string, f api.Finding) {
	c.printf("%s%s [%s]: %s%s", lead, f.Severity, f.Code, place(f.File, f.Network), f.Message)
	for _, line := range f.Fix {
		c.printf("    %s", line)
	}
}

// place says where something was found, as the start of a line.
func place(file, network string) (s string) {
	if file != "" {
		s = file + ": "
	}
	if network != "" {
		s += "network " + network + ": "
	}
	return s
}
