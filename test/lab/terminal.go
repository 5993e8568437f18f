package lab

import (
	"fmt"
	"strings"

	"safe-ipam/internal/text"
)

// CLIOnTerminal runs a safe-ipam command on a terminal of some width, with one NAME=VALUE added to its environment.
// All output is in Stdout.
func (h *Host) CLIOnTerminal(columns int, variable string, args ...string) Result {
	h.T.Helper()
	line := fmt.Sprintf("stty cols %d; TERM=xterm %s %s", columns, variable, StaticBinary(h.T))
	for _, arg := range args {
		line += " " + text.ShellWord(arg)
	}
	r := h.Try("script", "--quiet", "--return", "--command", line, "/dev/null")
	r.Stdout = strings.ReplaceAll(r.Stdout, "\r\n", "\n")
	return r
}
