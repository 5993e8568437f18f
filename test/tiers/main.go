// Command tiers says which tiers of tests cannot run here, since go test is
// silent about what it skips.
package main

import (
	"fmt"

	"safe-ipam/test/lab"
)

func main() {
	for _, tier := range []lab.Tier{lab.Kernel, lab.Engine} {
		if err := tier.Lacks(); err != nil {
			fmt.Printf("Left out: the tests on %s, because %v.\n", tier, err)
		}
	}
}
