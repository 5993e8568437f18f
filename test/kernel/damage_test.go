package kernel_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"safe-ipam/test/lab"
)

// A stocked driver holds one of each thing whose loss would do harm.
type stocked struct {
	*lab.Host
	p              *lab.Plugin
	local, overlay string
}

func newStocked(t *testing.T) stocked {
	h := lanHost(t)
	s := stocked{Host: h, p: h.Serve()}
	h.CLI("set", "EXCLUDE=10.20.0.0/16").Expect(t, 0)
	var err error
	s.overlay, _, err = s.p.Overlay("", "")
	lab.Must(t, err)
	s.local = pin(t, s.p, "")
	address(t, s.p, s.overlay)
	address(t, s.p, s.local)
	return s
}

// outcome starts the driver again, and fails if it does harm, or refuses and does not say so. It returns what is refused.
func (s stocked) outcome(t *testing.T) (refusals string) {
	p := s.Serve()
	lab.Must(t, p.Greet())
	status := s.CLI("status")
	for _, c := range []struct{ name, id, next string }{{"local", s.local, "10.72.0.2"}, {"overlay", s.overlay, "10.79.255.3"}} {
		if addr, err := p.RequestAddress(c.id, ""); err != nil {
			refusals += c.name
		} else {
			lab.Equal(t, c.name+" address", addr, c.next)
		}
	}
	lab.Equal(t, "status fails", status.Status != 0, refusals != "")
	_, next, err := p.Overlay("", "")
	lab.Must(t, err)
	lab.Equal(t, "the next overlay", next.String(), "10.79.254.0/24")
	s.CLI("set", "LOG_LEVEL=debug").Expect(t, 0)
	_, err = p.Pin("10.20.1.0/24")
	refused(t, err, "which EXCLUDE marks as in use")
	return refusals
}

func TestDamageToAnyOneFile(t *testing.T) {
	flip := func(at int) func([]byte) []byte {
		return func(b []byte) []byte {
			b[at%len(b)] ^= 0xff
			return b
		}
	}
	replace := func(old, with string) func([]byte) []byte {
		return func(b []byte) []byte { return bytes.ReplaceAll(b, []byte(old), []byte(with)) }
	}
	const txid = 64 // in a meta page
	for name, c := range map[string]struct {
		damage   func([]byte) []byte
		harmless bool
	}{
		"last byte":   {damage: func(b []byte) []byte { return b[:len(b)-1] }},
		"a name":      {damage: replace("EXCLUDE", "EXCLUDF")},
		"a range":     {damage: replace("10.20.0.0", "10.21.0.0")},
		"an address":  {damage: replace("10.79.255.2", "10.79.255.7")},
		"deleted":     {damage: func([]byte) []byte { return nil }},
		"first meta":  {damage: flip(txid), harmless: true},
		"second meta": {damage: flip(os.Getpagesize() + txid), harmless: true},
	} {
		for i := range 2 {
			t.Run(fmt.Sprint(name, " ", i), func(t *testing.T) {
				s := newStocked(t)
				s.p.Stop(syscall.SIGKILL)
				files, _ := filepath.Glob(filepath.Join(s.StateDir(), "*"))
				files = slices.DeleteFunc(files, func(path string) bool { return strings.HasSuffix(path, ".lock") })
				content, err := os.ReadFile(files[i])
				lab.Must(t, errors.Join(err, os.Remove(files[i])))
				if content = c.damage(content); content != nil {
					lab.WriteFile(t, files[i], string(content))
				}
				if refusals := s.outcome(t); refusals == "localoverlay" || c.harmless && refusals != "" {
					t.Errorf("damage to %s costs too much: %s", files[i], refusals)
				}
			})
		}
	}
}

func TestStateDeletedUnderTheDriver(t *testing.T) {
	for name, end := range map[string]func(stocked){
		"stopped": func(s stocked) { s.p.Shut() },
		"killed later": func(s stocked) {
			s.p.AwaitLog("is written again")
			s.p.Stop(syscall.SIGKILL)
		},
		"killed after a request": func(s stocked) {
			_, err := s.p.Pin("10.9.0.0/24")
			lab.Must(s.T, err)
			s.p.Stop(syscall.SIGKILL)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStocked(t)
			s.Run("find", s.StateDir(), "-type", "f", "-delete")
			end(s)
			lab.Equal(t, "refused", s.outcome(t), "")
			id, err := s.Client().Pin("")
			lab.Must(t, err)
			lab.Equal(t, "the next block", subnetOf(id), "10.72.1.0/24")
		})
	}
}
