package kernel_test

import (
	"os"
	"sync"
	"testing"

	"safe-ipam/test/lab"
)

// A handler of one of the lab's servers may call Path during PowerOff, which must be no data race.
func TestAHandlerMayReachAHostThatIsPoweredOff(t *testing.T) {
	h := lab.NewHost(t)
	isReachable := func() bool {
		_, err := os.Stat(h.Path("/run"))
		return err == nil
	}
	lab.Equal(t, "reachable while it is on", isReachable(), true)

	var handler sync.WaitGroup
	handler.Go(func() { isReachable() })
	h.PowerOff()
	handler.Wait()
	lab.Equal(t, "reachable once it is off", isReachable(), false)
}
