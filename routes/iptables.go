package routes

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"strings"
	"unsafe"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// iptables-legacy keeps each table as one block of C structs, which a socket option returns.

const (
	legacyGetInfo    = 64 // IPT_SO_GET_INFO
	legacyGetEntries = 65 // IPT_SO_GET_ENTRIES
	legacyNameSize   = 32
	legacyHooks      = 5
)

// legacyInfo is struct ipt_getinfo.
type legacyInfo struct {
	name                  [legacyNameSize]byte
	validHooks            uint32
	chainStarts, policies [legacyHooks]uint32
	entries, size         uint32
}

// A legacyFamily says how struct ipt_entry or ip6t_entry is laid out. Each starts with
// the source, the destination, their two masks, and the names of two interfaces.
type legacyFamily struct {
	name, tableList string
	domain, level   int
	addrSize        int
	// These are offsets: of the flags that negate a test, of the target's offset, and of the first match.
	negations, target, matches int
}

func listLegacyTables() (rules []firewallRule, _ error) {
	for _, family := range []legacyFamily{
		{"ip", "/proc/net/ip_tables_names", unix.AF_INET, unix.SOL_IP, 4, 83, 88, 112},
		{"ip6", "/proc/net/ip6_tables_names", unix.AF_INET6, unix.SOL_IPV6, 16, 132, 140, 168},
	} {
		// Asking for a table that is not listed would load it.
		tables, err := os.ReadFile(family.tableList)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for _, table := range strings.Fields(string(tables)) {
			found, err := uninterrupted(func() ([]firewallRule, error) { return family.list(table) })
			if err != nil {
				return nil, err
			}
			rules = append(rules, found...)
		}
	}
	return rules, nil
}

func (f legacyFamily) list(table string) ([]firewallRule, error) {
	fd, err := unix.Socket(f.domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(fd) }()
	var info legacyInfo
	copy(info.name[:], table)
	if err := getsockopt(fd, f.level, legacyGetInfo, unsafe.Pointer(&info), int(unsafe.Sizeof(info))); err != nil {
		return nil, err
	}
	const header = 40 // struct ipt_get_entries: the name, the size, and padding
	block := make([]byte, header+info.size)
	copy(block, table)
	binary.NativeEndian.PutUint32(block[legacyNameSize:], info.size)
	err = getsockopt(fd, f.level, legacyGetEntries, unsafe.Pointer(&block[0]), len(block))
	if errors.Is(err, unix.EAGAIN) { // The table has changed since its size was read.
		return nil, nl.ErrDumpInterrupted
	}
	if err != nil {
		return nil, err
	}
	return f.parseTable(table, info, block[header:]), nil
}

func getsockopt(fd, level, option int, value unsafe.Pointer, size int) error {
	length := uint32(size)
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), uintptr(option), uintptr(value),
		uintptr(unsafe.Pointer(&length)), 0)
	if errno != 0 {
		return errno
	}
	return nil
}

func (f legacyFamily) parseTable(table string, info legacyInfo, entries []byte) (rules []firewallRule) {
	builtIn := map[int]string{}
	for hook, name := range []string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"} {
		if info.validHooks&(1<<hook) != 0 {
			builtIn[int(info.chainStarts[hook])] = name
		}
	}
	var chain string
	var number int
	for offset := 0; offset < len(entries); {
		if name, starts := builtIn[offset]; starts {
			chain, number = name, 0
		}
		entry := entries[offset:]
		entry = entry[:binary.NativeEndian.Uint16(entry[f.target+2:])]
		offset += len(entry)

		// A user's chain starts with an entry whose target is ERROR, and holds the chain's name.
		if target := parseExtension(entry[binary.NativeEndian.Uint16(entry[f.target:]):]); target.name == "ERROR" {
			chain = unix.ByteSliceToString(target.info)
			number = 0
			continue
		}
		number++
		r := f.parseEntry(entry)
		r.Table = table
		r.Chain = chain
		r.Number = number
		rules = append(rules, r)
	}
	return rules
}

func (f legacyFamily) parseEntry(entry []byte) (r firewallRule) {
	const notIn, notOut = 1 << 0, 1 << 1
	addr := func(i int) []byte { return entry[i*f.addrSize : (i+1)*f.addrSize] }
	r.Family, r.Legacy = f.name, true
	r.Sources = masked(addr(0), addr(2))
	r.Destinations = masked(addr(1), addr(3))

	r.shape = append(r.shape, entry[4*f.addrSize:f.negations+1]...)
	r.sparesLink = entry[f.negations]&(notIn|notOut) != 0
	for extensions := entry[f.matches:]; len(extensions) > 0; { // The target is the last.
		e := parseExtension(extensions)
		r.addExtension(e.name, e.revision, e.info)
		extensions = extensions[legacyNameSize+len(e.info):]
	}
	return r
}

// An extension is struct xt_entry_match or xt_entry_target.
type extension struct {
	name     string
	revision int
	info     []byte
}

func parseExtension(b []byte) extension {
	size := binary.NativeEndian.Uint16(b)
	return extension{unix.ByteSliceToString(b[2 : legacyNameSize-1]), int(b[legacyNameSize-1]), b[legacyNameSize:size]}
}
