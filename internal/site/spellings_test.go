package site_test

import (
	"encoding/csv"
	"flag"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go4.org/netipx"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/site"
	"safe-ipam/test/lab"
)

// spellings are ways to write a range. A tab starts another cell.
var spellings = []string{
	"{net}/{bits}", "{net} / {bits}", "{net}\u00a0/{bits}", "{net}/{bits}\u200b", "{net}/{bits} (LAN)", "{net}/{mask}", `{net}\{bits}`,
	"{net} {mask}", "{net} netmask {mask}", "{first} netmask {mask}", "{first}/{bits}", "{first} mask {bits}", "{net} {wildcard}", "{net}",
	"{net}-{bits}",
	"{net}\t{mask}", "{net}\t/{bits}", "{net}\t{bits}", "{first}\t{bits}", "{first}\t{mask}", "{first}\t{last}", "{net}\t{last}",
	"{first}-{last}", "{first} - {last}", "{first} – {last}", "{first}—{last}", "{first}..{last}", "{first}~{last}", "{first} {last}",
	"{first} to {last}", "{first} bis {last}", "{first} à {last}", "{first} up to and including {last}", "{first} -> {last}",
	"{two}.x.x", "{two}.*.*", "{two}.*", "{two}/16", "{two}.0-255.0-255",
}

func spellRange(spelling string, p netip.Prefix) string {
	mask := net.CIDRMask(p.Bits(), 32)
	return strings.NewReplacer(
		"{net}", p.Addr().String(),
		"{bits}", fmt.Sprint(p.Bits()),
		"{mask}", net.IP(mask).String(),
		"{wildcard}", net.IPv4(^mask[0], ^mask[1], ^mask[2], ^mask[3]).String(),
		"{first}", p.Addr().Next().String(),
		"{last}", netipx.PrefixLastIP(p).Prev().String(),
		"{two}", fmt.Sprintf("%d.%d", p.Addr().As4()[0], p.Addr().As4()[1]),
	).Replace(spelling)
}

// A writer makes a list as a person might. One that is tidy writes only CIDRs, so its list must be read.
type writer struct {
	*rapid.T
	tidy   bool
	listed []netip.Prefix
}

func (w *writer) oneOf(choices ...string) string {
	return rapid.SampledFrom(choices).Draw(w.T, "choice")
}

func (w *writer) sometimes() bool { return rapid.IntRange(0, 3).Draw(w.T, "sometimes") == 3 }

func (w *writer) label() string {
	return w.oneOf("Berlin", "#N/A", "#REF!", "#12", "Köln", "Paris, France", "Hall 2; north", `the "old" one`, "Workshop", "v1.2", "")
}

func (w *writer) nextRange() string {
	addr := netip.AddrFrom4([4]byte{10, byte(20 + 2*len(w.listed)), 0, 0})
	p := netip.PrefixFrom(addr, rapid.IntRange(16, 26).Draw(w.T, "bits"))
	w.listed = append(w.listed, p)
	if w.tidy || !w.sometimes() {
		return p.String()
	}
	return spellRange(w.oneOf(spellings...), p)
}

func (w *writer) rangeCell() string {
	cell := w.nextRange()
	switch {
	case !w.sometimes():
		return cell
	case w.tidy:
		return cell + ", " + w.nextRange()
	}
	return cell + w.oneOf(", ", "; ", " ", " and ", " + ", " / ", "\n", " (LAN)\n") + w.nextRange()
}

func (w *writer) text(rows int) string {
	var content strings.Builder
	for range rows {
		content.WriteString(w.rangeCell() + w.oneOf(" ", "\t", " # ", " - ") + w.label() + "\n")
	}
	return content.String()
}

func (w *writer) table(rows int) string {
	var content strings.Builder
	out := csv.NewWriter(&content)
	out.Comma = rune(w.oneOf(",", ";", "\t")[0])
	names := []string{
		"Network", "Subnet", "Workshop", "Préfixe", "Netz", "Shop floor", "Notebooks", "Masterclass", "Routers' LAN", "DNS zone", "",
	}
	columns := rapid.IntRange(1, 2).Draw(w.T, "columns")
	if w.tidy || !w.sometimes() {
		_ = out.Write([]string{"Site", w.oneOf(names[:5]...), w.oneOf(names...), "Notes"})
	}
	for range rows {
		cells := []string{w.label()}
		for range columns {
			cells = append(cells, strings.Split(w.rangeCell(), "\t")...)
		}
		if !w.tidy && w.sometimes() { // as from a script that quotes nothing
			out.Flush()
			line := strings.Join(append(cells, "", "x"), string(out.Comma))
			content.WriteString(strings.ReplaceAll(line, "\n", " ") + "\n")
			continue
		}
		if len(cells) > 3 { // A range in the column of notes is left out by a rule, unless the row is shifted.
			cells = append(cells, "x")
		}
		_ = out.Write(cells)
	}
	out.Flush()
	return content.String()
}

// save returns the bytes of a text as some editor writes them.
func (w *writer) save(content string) string {
	content = strings.ReplaceAll(content, "\n", w.oneOf("\n", "\r\n", "\r"))
	encodings := []encoding.Encoding{
		unicode.UTF8, unicode.UTF8BOM, unicode.UTF16(unicode.LittleEndian, unicode.UseBOM), charmap.Windows1252,
	}
	saved, err := rapid.SampledFrom(encodings).Draw(w.T, "encoding").NewEncoder().String(content)
	if err != nil {
		return content
	}
	return saved
}

func TestEveryRangeCountsOrTheFileIsRefused(t *testing.T) {
	lab.Must(t, flag.Set("rapid.seed", "1"))
	lab.Must(t, flag.Set("rapid.checks", "3000"))
	path := filepath.Join(t.TempDir(), "list")
	namesThePlace := regexp.MustCompile(`list: (line \d+: |no column holds ranges)`)
	rapid.Check(t, func(r *rapid.T) {
		w := &writer{T: r}
		w.tidy = w.sometimes()
		write := w.table
		if w.sometimes() {
			write = w.text
		}
		content := write(rapid.IntRange(1, 3).Draw(r, "rows"))
		files, err := site.ReadGiven(lab.WriteFile(t, path, w.save(content)))
		if err != nil {
			if w.tidy || !namesThePlace.MatchString(err.Error()) {
				r.Fatalf("%q is refused: %v", content, err)
			}
			return
		}
		var counted cidr.Set
		for _, entry := range files[0].Ranges {
			counted.Add(entry.Prefix)
			if !slices.ContainsFunc(w.listed, entry.Prefix.Overlaps) {
				r.Fatalf("%q does not have %s", content, entry.Prefix)
			}
		}
		for _, p := range w.listed {
			hosts := netipx.IPRangeFrom(p.Addr().Next(), netipx.PrefixLastIP(p).Prev())
			if slices.ContainsFunc(hosts.Prefixes(), func(part netip.Prefix) bool { return !counted.Covers(part) }) {
				r.Fatalf("%q has %s, but only this counts: %s", content, p, spell(files...))
			}
		}
	})
}
