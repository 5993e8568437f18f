package kernel_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"safe-ipam/internal/settings"
	"safe-ipam/test/lab"
)

// writeLarge writes a file of nearly the size limit, whose middle repeats.
func writeLarge(t *testing.T, path, head, middle, tail string) {
	f, err := os.Create(path)
	lab.Must(t, err)
	mebibyte := strings.Repeat(middle, 1<<20/len(middle))
	_, err = f.WriteString(head)
	for i := 0; i < 127 && err == nil; i++ {
		_, err = f.WriteString(mebibyte)
	}
	lab.Must(t, err)
	_, err = f.WriteString(tail)
	lab.Must(t, err)
	lab.Must(t, f.Close())
}

// peakMemory runs safe-ipam, and returns its peak resident size too. GNU time starts the command,
// because Linux counts the peak of a parent in that of its child, and the test process is large.
func peakMemory(h *lab.Host, args ...string) (result lab.Result, megabytes int) {
	report := filepath.Join(h.Dir, "peak")
	timed := []string{"--quiet", "--format", "%M", "--output", report, lab.StaticBinary(h.T)}
	result = h.Try("time", append(timed, args...)...)
	kibibytes, err := strconv.Atoi(h.Run("cat", report))
	lab.Must(h.T, err)
	return result, kibibytes * 1024 / 1e6
}

func TestAFileAtTheSizeLimitNeedsLittleMemory(t *testing.T) {
	h := lanHost(t)
	path := filepath.Join(h.Dir, "large")
	entry := fmt.Sprintf(`{"prefix": "10.20.0.0/16", "description": "Berlin", "comments": %q}`, strings.Repeat("x", 1000))
	for name, c := range map[string]struct {
		head, middle, tail string
		status             int
		says               string
	}{
		"a line of commas":    {"prefix,name\n10.20.0.0/16", ",", "\n", 2, "line 2: it is longer than the limit"},
		"a quote never shut":  {"prefix,name\n10.20.0.0/16,\"", "a\n", "", 2, "line 2: it is longer than the limit"},
		"rows of commas":      {"prefix,name\n10.20.0.0/16,Berlin\n", strings.Repeat(",", 1000) + "\n", "", 1, "Berlin"},
		"many entries":        {`{"results": [`, entry + ",", entry + "]}", 1, "Berlin"},
		"one entry of blanks": {`[{"prefix": "10.20.0.0/16"}`, " ", "]", 2, "larger than the limit"},
	} {
		writeLarge(t, path, c.head, c.middle, c.tail)
		result, megabytes := peakMemory(h, "check", "10.20.0.0/24", "--exclude-from", path)
		result.Expect(t, c.status, c.says)
		if megabytes > 300 {
			t.Errorf("%s takes %d MB", name, megabytes)
		}
	}
}

// The kernel says whether a file is open for writing only to its owner, and to those who have CAP_LEASE.
func TestAShortenedFileWaitsWhereNoLeaseIsGranted(t *testing.T) {
	h := siteHost(t)
	list := lab.WriteFile(t, h.Path(settings.RangeDir+"/offices"), "10.20.0.0/16 Berlin\n10.30.0.0/16 Lyon\n")
	lab.Must(t, os.Chown(list, 65534, 65534))
	p := h.ServeWith(h.Command("setpriv", "--bounding-set", "-lease", lab.StaticBinary(t), "serve", "--state-dir", h.StateDir()))
	lab.Contains(t, refusal(t, p, "10.30.0.0/24"), "Lyon")

	download, err := os.Create(list)
	lab.Must(t, err)
	defer func() { _ = download.Close() }()
	_, err = download.WriteString("10.20.0.0/16 Berlin, anew\n")
	lab.Must(t, err)
	lab.Await(t, "the driver to read the file", func() bool {
		return strings.Contains(p.Log(), "may still be writing it") || strings.Contains(refusal(t, p, "10.20.0.0/24"), "anew")
	})
	lab.Contains(t, refusal(t, p, "10.30.0.0/24"), "Lyon")
}
