package store

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"safe-ipam/internal/file"
	"safe-ipam/ipam/state"
)

// The global address space has to outlive the driver, but not the machine: after a reboot
// Swarm replays all of it. So it is a log that is never synced, apart from the state file, which
// a power cut must not damage. docs/state.md gives its format.

// OverlaysName is that log's name inside the directory.
const OverlaysName = "overlays.log"

const overlaysHeader = "overlays 1 "

func appendLine(b []byte, line string) []byte {
	return fmt.Appendf(b, "%08x %s\n", crc32.ChecksumIEEE([]byte(line)), line)
}

func encodeLog(log state.Log) (b []byte) {
	if log.Whole {
		b = appendLine(b, overlaysHeader+strconv.FormatUint(uint64(log.Boot), 16))
	}
	for _, e := range log.Events {
		addr, _ := e.Addr.MarshalText() // It never fails.
		line := fmt.Sprintf("%s %s %s", e.Op, e.ID, addr)
		if !e.Chosen.IsZero() {
			line += " " + e.Chosen.UTC().Format(time.RFC3339Nano)
		}
		b = appendLine(b, strings.TrimSpace(line))
	}
	return b
}

// decodeLog leaves out a last line that has no end. Its call was never answered.
func decodeLog(content string) (log state.Log, err error) {
	for whole := range strings.Lines(content[:strings.LastIndexByte(content, '\n')+1]) {
		_, line, _ := strings.Cut(strings.TrimSuffix(whole, "\n"), " ")
		boot, isHeader := strings.CutPrefix(line, overlaysHeader)
		if string(appendLine(nil, line)) != whole || isHeader == log.Whole {
			return state.Log{}, fmt.Errorf("%s is damaged, or of a newer format", OverlaysName)
		}
		if isHeader {
			n, _ := strconv.ParseUint(boot, 16, 64)
			log = state.Log{Whole: true, Boot: state.Boot(n)}
			continue
		}
		fields := append(strings.Fields(line), "", "", "", "")
		e := state.Event{Op: state.Op(fields[0])}
		if e.ID, err = state.ParsePoolID(fields[1]); err != nil {
			return state.Log{}, fmt.Errorf("%s is damaged: %w", OverlaysName, err)
		}
		e.Addr, _ = netip.ParseAddr(fields[2])
		e.Chosen, _ = time.Parse(time.RFC3339Nano, fields[3])
		log.Events = append(log.Events, e)
	}
	return log, nil
}

func (s *Store) readOverlays() (log state.Log, _ error) {
	content, err := os.ReadFile(s.path(OverlaysName))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return log, err
	}
	log, s.OverlayDamage = decodeLog(string(content))
	return log, nil
}

// writeOverlays appends to the log. The first that it is given must be whole.
func (s *Store) writeOverlays(log state.Log) (err error) {
	if !log.Whole {
		_, err = s.overlays.Write(encodeLog(log))
		return err
	}
	if err := file.Replace(s.path(OverlaysName), encodeLog(log), 0o600); err != nil {
		return err
	}
	_ = s.overlays.Close() // There may be none.
	s.overlays, err = os.OpenFile(s.path(OverlaysName), os.O_WRONLY|os.O_APPEND, 0)
	return err
}
