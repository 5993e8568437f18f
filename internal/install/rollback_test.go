package install

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"safe-ipam/internal/docker"
	"safe-ipam/test/lab"
)

func TestPlanRollback(t *testing.T) {
	old, backup, kept := &docker.Plugin{ID: "old", Enabled: true}, &docker.Plugin{ID: "backup"}, &contents{}
	for name, c := range map[string]struct {
		found installation
		kept  *contents
		want  rollback
	}{
		"the old one still runs": {found: installation{current: old}, want: keepOld},
		"it is disabled, and has a backup": {
			found: installation{current: &docker.Plugin{ID: "old"}, backup: backup}, kept: kept, want: keepOld,
		},
		"it is removed": {found: installation{backup: backup}, kept: kept, want: recreateOld},
		"the new one does not start": {
			found: installation{current: &docker.Plugin{ID: "new"}, backup: backup}, kept: kept, want: recreateOld,
		},
		"the new one has served": {
			found: installation{current: &docker.Plugin{ID: "new", Enabled: true}, backup: backup}, kept: kept, want: tooLate,
		},
		"another run has removed it":         {found: installation{backup: backup}, want: tooLate},
		"the new one has the only state now": {found: installation{current: &docker.Plugin{ID: "new"}}, kept: kept, want: tooLate},
	} {
		lab.Equal(t, name, (&upgrade{old: old, kept: c.kept}).planRollback(c.found), c.want)
	}
}

func TestSyncPlugin(t *testing.T) {
	root, p := t.TempDir(), docker.Plugin{ID: "abc", Name: "safe-ipam:v1"}
	lab.Equal(t, "on another machine", syncPlugin(root, p), nil)

	dir := filepath.Join(root, "plugins", p.ID)
	lab.WriteFile(t, dir+"/rootfs/state.db", "state")
	lab.Must(t, syscall.Mkfifo(dir+"/rootfs/pipe", 0o600))
	lab.Equal(t, "beside a pipe", syncPlugin(root, p), nil)

	// No file of /proc can be synced.
	broken := t.TempDir()
	lab.Must(t, os.Symlink("/proc/sys/kernel", filepath.Join(broken, "plugins")))
	err := syncPlugin(broken, docker.Plugin{ID: "random", Name: p.Name})
	lab.Equal(t, "a sync that fails is reported", err != nil && strings.Contains(err.Error(), "cannot be written to the disk"), true)
}
