// Command safe-ipam is a Docker IPAM plugin that keeps container networks off
// the ranges that the host uses, and the command line that goes with it.
package main

import (
	"os"

	"safe-ipam/internal/cli"
)

// The Makefile sets these through the linker.
var version, commit string

func main() {
	os.Exit(cli.Run(os.Args, version, commit))
}
