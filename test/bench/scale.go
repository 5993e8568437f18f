package main

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"safe-ipam/ipam/state"
	"safe-ipam/plugin/store"
	"safe-ipam/test/lab"
)

const leasePool = "10.1.0.0/16"

// loaded returns a host whose plugin holds that many networks and leases.
func (b bench) loaded(networks, leases int) (*lab.Host, *lab.Plugin) {
	h, _ := b.lanHost()
	p := h.Serve()
	for range networks {
		_, err := p.Pin("")
		lab.Must(b, err)
	}
	_, err := p.Pin(leasePool)
	lab.Must(b, err)
	p.Shut()

	// Leases go in by the thousand, since each request would wait for the disk.
	s, _, err := store.Open(h.StateDir())
	lab.Must(b, err)
	id, _ := state.ParsePoolID(leasePool)
	for addr := id.Subnet.Addr(); leases > 0; {
		var change state.Change
		for ; leases > 0 && len(change.Put.Leases) < 1000; leases-- {
			addr = addr.Next()
			change.Put.Leases = append(change.Put.Leases, state.Lease{Addr: addr, Pool: id, Held: true, Since: time.Now()})
		}
		lab.Must(b, s.Commit(change))
	}
	lab.Must(b, s.Close())
	return h, h.Serve()
}

func (b bench) state() {
	h, large := b.loaded(2000, 60000)
	_, small := b.loaded(10, 10)
	b.ratio("Pool request, 2,000 networks over 10", 2, 500, b.poolRequest(large), b.poolRequest(small))
	b.ratio("Address request, 60,000 leases over 10", 1.5, 1000, b.addressRequest(large, leasePool), b.addressRequest(small, leasePool))

	start := medians(9, func() time.Duration {
		large.Shut()
		return b.timed(func() error {
			large = h.Serve()
			_, err := large.RequestAddress(leasePool, "")
			return err
		})
	})[0]
	b.row("Start until the first address, with that state", "", start.Seconds(), 0.5, " s")
}

func (b bench) flows() {
	const count = 100_000
	h, router := b.lanHost()
	router.IP("route add local 172.16.0.0/14 dev lo")
	h.Run("iptables", "-A", "OUTPUT", "-m", "conntrack", "--ctstate", "NEW")
	h.Sysctl("net/netfilter/nf_conntrack_icmp_timeout", "3600")
	busy := h.Serve()
	lab.Must(b, h.Do(func() error {
		conn, err := net.ListenIP("ip4:icmp", nil)
		if err != nil {
			return err
		}
		defer func() { _ = conn.Close() }()
		for i, to := 0, netip.MustParseAddr("172.16.0.1"); i < count && err == nil; i, to = i+1, to.Next() {
			_, err = conn.WriteToIP([]byte{8, 0, 0xf7, 0xff, 0, 0, 0, 0}, &net.IPAddr{IP: to.AsSlice()})
		}
		return err
	}))
	if tracked, _ := strconv.Atoi(h.Run("cat", "/proc/sys/net/netfilter/nf_conntrack_count")); tracked < count {
		b.Fatalf("only %d flows are tracked; raise nf_conntrack_max", tracked)
	}
	busy.AwaitHint(b, "172.17.134.0/24")

	quiet, _ := b.lanHost()
	b.ratio("Pool request, 100,000 tracked flows over none", 1.5, 1000, b.poolRequest(busy), b.poolRequest(quiet.Serve()))
	b.row("Peak memory with those flows", "", b.peakMemory(busy), 35, " MB")
}

// growth shows that ten times the work costs at most ten times as much. The two
// hosts take turns to exist, since the kernel has one table of sockets for all.
func (b bench) growth(what string, n int, grow func(b bench, h, router *lab.Host, n int)) {
	request := func(n int) (median time.Duration) {
		lab.Scope(b, func(t lab.T) {
			b := bench{t, b.missed}
			h, router := b.lanHost()
			grow(b, h, router, n)
			median = medians(200, b.poolRequest(h.Serve()))[0]
		})
		return median
	}
	small, large := request(n/10), request(n)
	b.row(what, ms(large)+" over "+ms(small), float64(large)/float64(small), 10, "")
}

func (b bench) bridges() {
	b.growth("Pool request, 300 bridges over 30", 300, func(_ bench, h, _ *lab.Host, n int) {
		var commands bytes.Buffer
		for i := range n {
			fmt.Fprintf(&commands, "link add br-%012x up type bridge\naddr add 10.%d.%d.1/24 dev br-%012[1]x\n", i, 72+i/256, i%256)
		}
		h.Batch(&commands)
	})
}

func (b bench) sockets() {
	b.growth("Pool request, 20,000 sockets over 2,000", 20000, func(b bench, h, router *lab.Host, n int) {
		router.IP("route add local 172.16.0.0/14 dev lo")
		router.Sysctl("net/core/somaxconn", "65535")
		listener := b.tcpSocket(router, func(fd int) error { // It never accepts, so its ends take no descriptors.
			return errors.Join(unix.Bind(fd, &unix.SockaddrInet4{Port: lab.EchoPort}), unix.Listen(fd, n))
		})
		b.Cleanup(func() { _ = listener.Close() })

		// Each has a peer of its own, which is the worst case. Other processes hold
		// them, to stay within the limit on open files.
		const batch = 500
		peer := netip.MustParseAddr("172.16.0.0")
		for range n / batch {
			holder := h.Command("sleep", "infinity")
			for range batch {
				peer = peer.Next()
				holder.ExtraFiles = append(holder.ExtraFiles, b.tcpSocket(h, func(fd int) error {
					return unix.Connect(fd, &unix.SockaddrInet4{Addr: peer.As4(), Port: lab.EchoPort})
				}))
			}
			h.Start(holder)
			for _, f := range holder.ExtraFiles {
				_ = f.Close()
			}
		}
	})
}

func (b bench) tcpSocket(h *lab.Host, use func(fd int) error) (socket *os.File) {
	lab.Must(b, h.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		socket = os.NewFile(uintptr(fd), "socket")
		return errors.Join(unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}), use(fd))
	}))
	return socket
}
