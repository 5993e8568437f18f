package cli

import (
	"cmp"
	"encoding/json"
	"fmt"

	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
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

func (c *cli) withJSON(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().BoolVar(&c.json, "json", false, "print JSON")
	return cmd
}

func (c *cli) jsonEncoder(indent string) *json.Encoder {
	encoder := json.NewEncoder(c.stdout)
	encoder.SetIndent("", indent)
	encoder.SetEscapeHTML(false)
	return encoder
}

// report prints a result as JSON if that was asked for, and else as text. The
// command then exits with 1 unless the result is fine.
func report[Result any](c *cli, result Result, fine bool, asText func()) error {
	if !c.json {
		asText()
	} else if err := c.jsonEncoder("  ").Encode(result); err != nil {
		return err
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

func (c *cli) noteSkipped(sources []string) {
	for _, source := range sources {
		c.notef("could not read %s", source)
	}
}

// noteVerdict prints all of a verdict on a picked subnet but the subnet.
func (c *cli) noteVerdict(verdict api.Verdict) {
	c.noteSkipped(verdict.Skipped)
	for _, warning := range verdict.Warnings {
		c.notef("%s", warning)
	}
	if !verdict.Accepted {
		c.notef("%s", verdict.Refusal)
	}
}

func (c *cli) printSettings(values []settings.Value) {
	for _, v := range values {
		c.printf("%s is %s", v.Name, cmp.Or(v.Value, "at its default"))
	}
}
