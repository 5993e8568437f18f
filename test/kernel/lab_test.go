package kernel_test

import (
	"os"
	"sync"
	"testing"

	"safe-ipam/test/lab"
)

// The lab's servers outlive their host, and the race detector fails every waiting test for one of their handlers.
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
