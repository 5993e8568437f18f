package store

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"safe-ipam/internal/settings"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// format1 is what testdata/v1 holds. The files there are never made again: every
// later release must open them as they are.
func format1() state.Records {
	prefix, addr := netip.MustParsePrefix, netip.MustParseAddr
	when := time.Date(2026, 12, 1, 8, 30, 0, 0, time.UTC)
	bridge := state.GrantID{Subnet: prefix("10.72.0.0/24"), Range: prefix("10.72.0.0/24")}
	lan := state.GrantID{Subnet: prefix("192.168.1.0/24"), Range: prefix("192.168.1.128/25")}
	v6 := state.GrantID{Subnet: prefix("fd12:3456:789a::/64"), Range: prefix("fd12:3456:789a::/64")}
	router := addr("192.168.1.1")
	return state.Records{
		Meta: &state.Meta{
			ULA: prefix("fd12:3456:789a::/48"), SetAside: "state.db.damaged-1", Former: []netip.Prefix{prefix("172.18.0.0/16")},
		},
		Grants: []state.Grant{
			{
				ID:        bridge,
				Holders:   []state.Holder{{Gateway: addr("10.72.0.1")}},
				Since:     when,
				Tolerated: []netip.Prefix{prefix("10.0.0.0/8")},
			},
			{
				ID:       lan,
				Holders:  []state.Holder{{Gateway: router}, {Gateway: router}},
				Since:    when,
				LAN:      true,
				Router:   router,
				Reserved: []netip.Addr{router, addr("192.168.1.20")},
			},
			{ID: v6, Holders: []state.Holder{{}}, Since: when},
		},
		Leases: []state.Lease{
			{Addr: addr("10.72.0.2"), Pool: state.PoolID{GrantID: bridge}, Held: true, Boot: 7, Since: when},
			{Addr: addr("10.72.0.9"), Pool: state.PoolID{GrantID: bridge}, Fixed: true, Boot: 6, Since: when},
			{
				Addr:  addr("192.168.1.130"),
				Pool:  state.PoolID{GrantID: lan},
				Use:   state.UseUnsure,
				Held:  true,
				Fixed: true,
				Boot:  7,
				Since: when,
			},
			{Addr: addr("fd12:3456:789a::2"), Pool: state.PoolID{GrantID: v6}, Held: true, Boot: 7, Since: when},
		},
		Keys: []state.Key{{Name: "db", Subnet: v6.Subnet, Used: when}, {Name: "db", Subnet: bridge.Subnet, Used: when}},
		Hints: []state.Hint{
			{Prefix: prefix("10.8.0.0/16"), Kind: host.KindRoute, Link: "tun0", Seen: when},
			{Prefix: prefix("192.168.17.0/24"), Kind: host.KindFlow, Seen: when},
		},
	}
}

// format2 is what the state file in testdata/v2 holds.
func format2() state.Records {
	r := format1()
	r.Meta.Reconciled = true
	lan := &r.Grants[1]
	lan.Holders[1].Tag, lan.Holders[1].New, lan.Released = 0x5f3a9c01, true, []state.Tag{0, 7}
	r.Leases[2].Pool.Tag = lan.Holders[1].Tag
	r.Leases[0].Use, r.Leases[1].Use, r.Leases[3].Use = state.UseDoubled, state.UseKept, state.UseAuxiliary
	for _, kind := range []state.HistoryKind{state.WasFixed, state.WasPinned, state.WasReturned, state.WasServing, state.WasSuspect} {
		r.History = append(r.History, state.HistoryEntry{Kind: kind, Prefix: netip.MustParsePrefix("10.72.1.0/24"), Time: lan.Since})
	}
	return r
}

// withOthers returns format2, with what the files beside it hold in testdata/v2.
func withOthers() Records {
	r := Records{Records: format2()}
	r.Settings = &settings.Stored{
		Started: settings.Raw{settings.Pools: "10.200.0.0/16"}, Set: settings.Raw{settings.Exclude: "10.20.0.0/16"},
	}
	subnet := netip.MustParsePrefix("10.79.255.0/24")
	id, task := state.PoolID{GrantID: state.GrantID{Subnet: subnet, Range: subnet}, Tag: 0x5f3a9c01}, netip.MustParseAddr("10.79.255.2")
	r.Overlays = state.Log{Whole: true, Boot: 7, Events: []state.Event{
		{Op: state.OpHold, ID: id}, {Op: state.OpGateway, ID: id, Addr: task.Prev()}, {
			Op: state.OpGive, ID: id, Addr: task, Chosen: r.Grants[0].Since,
		}, {Op: state.OpList, ID: id, Addr: task},
	}}
	return r
}

// format3 is what testdata/v3 holds.
func format3() Records {
	r := withOthers()
	id := r.Overlays.Events[0].ID
	r.Meta.Led, r.Meta.LedBoot = []state.GrantID{id.GrantID}, 7
	r.Meta.Dockerd = state.DockerdRanges{
		Docker0: []netip.Prefix{netip.MustParsePrefix("10.73.0.0/24")},
		Pools:   []netip.Prefix{netip.MustParsePrefix("10.74.0.0/16")},
	}
	r.Overlays.Events = append(r.Overlays.Events, state.Event{
		Op: state.OpReserve, ID: id, Addr: netip.MustParseAddr("10.79.255.9"),
	}, state.Event{Op: state.OpSuspend, ID: id})
	return r
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// reopen applies changes to the state in dir, and returns what it then holds.
func reopen(t *testing.T, dir string, changes ...state.Change) Records {
	t.Helper()
	s, records, err := Open(dir)
	must(t, err)
	must(t, s.Damage)
	for _, change := range changes {
		must(t, s.Commit(change))
	}
	must(t, s.Close())
	if len(changes) > 0 {
		return reopen(t, dir)
	}
	return records
}

func fixture(t *testing.T, name string) string {
	dir := t.TempDir()
	must(t, os.CopyFS(dir, os.DirFS(filepath.Join("testdata", name))))
	return dir
}

func TestOpensEveryFormat(t *testing.T) {
	for name, want := range map[string]Records{"v1": {Records: format1()}, "v2": withOthers(), "v3": format3()} {
		dir := fixture(t, name)
		for _, when := range []string{"first", "again"} {
			if got := reopen(t, dir); !reflect.DeepEqual(got, want) {
				t.Errorf("%s, opened %s: got %+v\nwant %+v", name, when, got, want)
			}
		}
		if _, format, err := load(filepath.Join(dir, FileName)); format != version {
			t.Errorf("%s now has format %d (%v)", name, format, err)
		}
		if left, _ := os.ReadDir(dir); len(left) != 2 {
			t.Errorf("%s: the files are now %v", name, left)
		}
		if got := reopen(t, dir, state.Change{Delete: want.Records},
			state.Change{Overlays: state.Log{Whole: true}}); !(state.Change{Put: got.Records}).Empty() {
			t.Errorf("%s: left after deleting everything: %+v", name, got)
		}
		s, _, err := Open(dir)
		must(t, err)
		must(t, errors.Join(s.CommitSettings(format3().Settings, nil), s.Close()))
		if got := reopen(t, dir, state.Change{Put: format3().Records},
			state.Change{Overlays: format3().Overlays}); !reflect.DeepEqual(got, format3()) {
			t.Errorf("%s, written again: got %+v", name, got)
		}
	}
}

func TestTheOverlayLogOfFormat2(t *testing.T) {
	for cut, whole := range map[int]bool{1: true, 2: false, 30: false} {
		dir := fixture(t, "v2")
		info, err := os.Stat(filepath.Join(dir, overlaysFile))
		must(t, err)
		must(t, os.Truncate(filepath.Join(dir, overlaysFile), info.Size()-int64(cut)))
		got, want := reopen(t, dir).Overlays, withOthers().Overlays
		if !whole {
			want.Events = slices.Repeat([]state.Event{{Op: state.OpHold, ID: state.PoolID{GrantID: want.Events[0].ID.GrantID}}}, 3)
		}
		if !reflect.DeepEqual(got, want) {
			t.Errorf("%d bytes short: got %+v", cut, got)
		}
	}
}

func TestSettingsThatNeitherFileHasAreLost(t *testing.T) {
	for name, lose := range map[string]func(string) error{
		"deleted": os.Remove, "damaged": func(path string) error { return os.Truncate(path, 100) },
	} {
		dir := fixture(t, "v3")
		must(t, errors.Join(os.Truncate(filepath.Join(dir, FileName), 100), lose(filepath.Join(dir, JournalName))))
		s, got, err := Open(dir)
		must(t, err)
		must(t, s.Close())
		if got.Settings == nil || !got.Settings.Lost {
			t.Errorf("with the journal %s, the settings are %+v", name, got.Settings)
		}
	}
}

func TestSharedDirectoryKeepsItsMode(t *testing.T) {
	dir := t.TempDir()
	must(t, errors.Join(os.Chmod(dir, 0o755), os.Mkdir(filepath.Join(dir, "theirs"), 0o755)))
	reopen(t, dir)
	if info, _ := os.Stat(dir); info.Mode().Perm() != 0o755 {
		t.Errorf("the mode is now %v", info.Mode())
	}
}

// Whatever is done to the file, loading gives all of the state or an error.
func TestDamageNeverGoesUnnoticed(t *testing.T) {
	dir, records := t.TempDir(), format2()
	for i := range 200 { // Enough for branch pages.
		lease := records.Leases[0]
		lease.Addr = netip.MustParseAddr(fmt.Sprint("10.72.0.", 20+i))
		records.Leases = append(records.Leases, lease)
	}
	want := reopen(t, dir, state.Change{Put: records}, state.Change{Delete: state.Records{Keys: records.Keys[:1]}})
	path := filepath.Join(dir, FileName)
	good, err := os.ReadFile(path)
	must(t, err)
	page := os.Getpagesize()
	pages := len(bytes.TrimRight(good, "\x00"))/page + 1

	random, noticed := rand.New(rand.NewPCG(1, 1)), 0
	for trial := range 2000 {
		file, at := slices.Clone(good), random.IntN(pages)*page
		switch trial % 8 {
		case 0:
			file = file[:at+random.IntN(page)]
		case 1:
			copy(file[at:at+page], good[random.IntN(pages)*page:])
		case 2, 3:
			file[at+random.IntN(page)] ^= 1 << random.IntN(8)
		case 4, 5: // Small values in a header make cycles.
			file[at+random.IntN(96)] = byte(random.IntN(pages))
		default:
			file[at+random.IntN(96)] = byte(random.IntN(256))
		}
		must(t, os.WriteFile(path, file, 0o600))
		switch got, _, err := load(path); {
		case errors.Is(err, errDamaged), err != nil && strings.Contains(err.Error(), "has format"):
			noticed++
		case err != nil || !reflect.DeepEqual(got, want):
			t.Fatalf("trial %d: loaded %d leases and %d keys, with error %v", trial, len(got.Leases), len(got.Keys), err)
		}
	}
	if noticed < 500 {
		t.Errorf("only %d trials did any damage", noticed)
	}
}
