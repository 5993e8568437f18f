package kernel_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	protocol "github.com/docker/go-plugins-helpers/ipam"
	bolt "go.etcd.io/bbolt"

	"safe-ipam/ipam/codes"
	"safe-ipam/plugin/store"
	"safe-ipam/test/lab"
)

// A ledger holds what the plugin has acknowledged and has not been asked to
// take back: pools, and addresses with their pool.
type ledger struct {
	t    *testing.T
	mu   sync.Mutex
	held map[string]string
}

func (l *ledger) add(what, pool string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, twice := l.held[subnetOf(what)]; twice {
		l.t.Errorf("%s was given out twice", what)
	}
	l.held[subnetOf(what)] = pool
}

func (l *ledger) drop(what string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.held, subnetOf(what))
}

// work makes requests until the plugin dies.
func (l *ledger) work(p *lab.Plugin, shared string, random *rand.Rand, answered *atomic.Int64) {
	for {
		var what, pool string
		var err error
		if random.IntN(4) == 0 {
			what, err = p.Pin("")
		} else {
			pool = shared
			what, err = p.RequestAddress(shared, "")
		}
		if err == nil {
			l.add(what, pool)
			answered.Add(1)
		}
		if err == nil && random.IntN(3) == 0 {
			if l.drop(what); pool == "" {
				err = p.ReleasePool(what)
			} else {
				err = p.ReleaseAddress(pool, what)
			}
		}
		if errors.As(err, new(codes.Refusal)) {
			l.t.Errorf("refused: %v", err)
		}
		if err != nil {
			return
		}
	}
}

func TestKilledUnderLoad(t *testing.T) {
	h := lanHost(t)
	const pools = "POOLS=base=10.64.0.0/10,size=28"
	p := h.Serve(pools)
	shared, l := pin(t, p, "10.1.0.0/16"), &ledger{t: t, held: map[string]string{}}
	for round := range uint64(60) {
		var wg sync.WaitGroup
		var answered atomic.Int64
		for worker := range uint64(6) {
			wg.Go(func() { l.work(p, shared, rand.New(rand.NewPCG(round, worker)), &answered) })
		}
		lab.Await(t, "some answers", func() bool { return answered.Load() > int64(round%20) })
		p.Stop(syscall.SIGKILL)
		wg.Wait()
		p = h.Serve(pools)
	}

	if len(l.held) < 200 {
		t.Fatalf("only %d pools and addresses are held", len(l.held))
	}
	for what, pool := range l.held {
		if pool == "" {
			_, err := p.Pin(what)
			refused(t, err, "given out")
		} else {
			_, err := p.RequestAddress(pool, what)
			refused(t, err, "already in use")
		}
	}
}

func fill(h *lab.Host) {
	h.Try("sh", "-c", `cat /dev/zero >"$0/filler"`, h.StateDir()).Expect(h.T, 1, "No space left")
}

func smallDisk(t *testing.T) *lab.Host {
	h := lanHost(t)
	h.Run("mkdir", h.StateDir())
	h.Run("mount", "-t", "tmpfs", "-o", "size=1m,mode=700", "tmpfs", h.StateDir())
	return h
}

func TestFullDisk(t *testing.T) {
	h := smallDisk(t)
	p := h.Serve()
	id := pin(t, p, "10.1.0.0/16")
	fill(h)

	// The file has some free pages of its own to use up first.
	var given int
	var err error
	for ; err == nil && given < 5000; given++ {
		_, err = p.RequestAddress(id, "")
	}
	refused(t, err, "no space left on device", "nothing was changed", "has room")
	_, err = p.RequestAddress(id, "")
	refused(t, err, "no space left on device")
	h.CLI("status").Expect(t, 1, "PROBLEM: safe-ipam cannot write its state")
	h.Run("rm", h.StateDir()+"/filler")
	h.CLI("status").Expect(t, 0)
	lab.Equal(t, "the address that had failed", address(t, p, id), fmt.Sprintf("10.1.%d.%d", given>>8, given&255))
	p.Stop(syscall.SIGKILL)
	given++
	lab.Equal(t, "the one after, in a new run", address(t, h.Serve(), id), fmt.Sprintf("10.1.%d.%d", given>>8, given&255))
}

func TestDiskFullFromTheStart(t *testing.T) {
	h := smallDisk(t)
	fill(h)
	p := h.Serve()
	_, err := p.Pin("")
	refused(t, err, "no space left on device")
	h.Run("rm", h.StateDir()+"/filler")
	lab.Equal(t, "block", subnetOf(pin(t, p, "")), "10.72.0.0/24")
	lab.NeverSays(t, p.Log(), "damaged")
}

func TestDamagedState(t *testing.T) {
	for name, damage := range map[string]func([]byte) []byte{
		"empty":     func([]byte) []byte { return []byte{} },
		"truncated": func(b []byte) []byte { return b[:3*os.Getpagesize()] },
		"garbled":   func(b []byte) []byte { return bytes.ReplaceAll(b, []byte("10.72.0.0/24"), []byte("10.72.0.0/23")) },
		"not-bbolt": func(b []byte) []byte { return bytes.Repeat([]byte("junk"), len(b)) },
	} {
		t.Run(name, func(t *testing.T) {
			h := lanHost(t)
			p := h.Serve()
			id := pin(t, p, "")
			address(t, p, id)
			p.Shut()
			path := filepath.Join(h.StateDir(), store.FileName)
			damaged := damage(stateFile(t, h))
			lab.Must(t, os.WriteFile(path, damaged, 0o600))

			for range 2 { // The cause is still named after a restart.
				p = h.Serve()
				_, err := p.RequestAddress(id, "")
				refused(t, err, "damaged", "safe-ipam repair")
				_, _, err = p.RequestPool(protocol.RequestPoolRequest{
					Pool: "192.168.1.0/24", Options: map[string]string{"network-driver": "macvlan"},
				})
				refused(t, err, "damaged", "safe-ipam repair")
				lab.Must(t, p.ReleaseAddress(id, "10.72.0.1"))
				lab.Must(t, p.ReleasePool(pin(t, p, "10.9.0.0/24")))
				p.Shut()
			}
			aside, _ := filepath.Glob(path + ".damaged-*")
			if len(aside) != 1 {
				t.Fatalf("set aside: %v", aside)
			}
			if kept, _ := os.ReadFile(aside[0]); !bytes.Equal(kept, damaged) {
				t.Error("the damaged file was not kept as it was")
			}
		})
	}
}

func TestNewerState(t *testing.T) {
	h := lanHost(t)
	p := h.Serve()
	id := pin(t, p, "")
	p.Shut()
	db, err := bolt.Open(filepath.Join(h.StateDir(), store.FileName), 0o600, nil)
	lab.Must(t, err)
	lab.Must(t, db.Update(func(tx *bolt.Tx) error { return tx.Bucket([]byte("meta")).Put([]byte("version"), []byte("99")) }))
	lab.Must(t, db.Close())
	before := stateFile(t, h)

	p = h.Serve()
	_, err = p.Pin("")
	refused(t, err, "format 99", "upgrade")
	_, err = p.RequestAddress(id, "")
	refused(t, err, "format 99")
	status, err := p.Status()
	lab.Must(t, err)
	lab.Contains(t, status.BadState, "format 99")
	p.Shut()
	lab.Equal(t, "untouched", bytes.Equal(before, stateFile(t, h)), true)
}

func TestStateOfFormat1(t *testing.T) {
	h := lanHost(t)
	lab.CopyFile(t, filepath.Join(lab.Root(t), "plugin/store/testdata/v1/state.db"), filepath.Join(h.StateDir(), store.FileName))
	p := h.Serve()
	lab.Equal(t, "address, with its container gone since that boot", address(t, p, "10.72.0.0/24"), "10.72.0.2")

	const shared = "192.168.1.0/24,192.168.1.128/25"
	for range 2 {
		lab.Must(t, p.ReleaseAddress(shared, "192.168.1.1"))
		lab.Must(t, p.ReleasePool(shared))
	}
	for _, want := range []string{"192.168.1.128", "192.168.1.129", "192.168.1.131"} { // The gap may be auxiliary.
		lab.Equal(t, "address on the other network", address(t, p, shared), want)
	}
}

func TestBadSettingSparesExistingNetworks(t *testing.T) {
	h := lanHost(t)
	p := h.Serve()
	id := pin(t, p, "")
	for setting, cure := range map[string]string{
		"POOLS=10/8":                "did you mean 10.0.0.0/8",
		"EXCLUDE=172.17.0.0/12":     "did you mean 172.16.0.0/12",
		"IGNORE_ROUTES=10.0.0.0/33": "from 0 to 32",
		"ALLOW_OVERLAP=true":        "write it like",
		"LOG_LEVEL=loud":            "use debug, info",
	} {
		p.Shut()
		p = h.Serve(setting)
		address(t, p, id)
		name, value, _ := bytes.Cut([]byte(setting), []byte("="))
		for _, subnet := range []string{"", "10.9.0.0/24"} {
			_, err := p.Pin(subnet)
			refused(t, err, string(name), string(value), cure)
		}
	}
}

func TestAddressHeldSinceAnEarlierBoot(t *testing.T) {
	h := lanHost(t)
	p := h.Serve()
	id := pin(t, p, "10.9.0.0/24")
	_, err := p.RequestAddress(id, "10.9.0.1")
	lab.Must(t, err)
	p.Stop(syscall.SIGKILL)
	_, err = h.Serve().RequestAddress(id, "10.9.0.1")
	refused(t, err, "already in use", "safe-ipam repair")

	h.Reboot()
	p = h.Serve()
	lab.Equal(t, "automatic address", address(t, p, id), "10.9.0.2")
	_, err = p.RequestAddress(id, "10.9.0.1")
	lab.Must(t, err)
	_, err = p.RequestAddress(id, "10.9.0.1")
	refused(t, err, "already in use")
}
