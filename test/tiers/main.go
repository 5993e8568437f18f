// Command tiers fails unless the tests on a real kernel and a real daemon can run here. It
// then makes the builds that they share, so that they can run side by side.
package main

import "safe-ipam/test/lab"

func main() {
	lab.Run(lab.Engine, func(t lab.T) {
		lab.StaticBinary(t)
		lab.Binary(t)
	})
}
