package dockerd

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"safe-ipam/internal/docker"
	"safe-ipam/test/lab"
)

// A process is an entry of a fake /proc. What it leaves empty is as for root's dockerd.
type process struct{ exe, uid, nsPID, pidfile, socket string }

func fakeProc(t *testing.T, processes ...process) (dir string) {
	dir = t.TempDir()
	for i, p := range processes {
		pid := strconv.Itoa(100 + i)
		home := filepath.Join(dir, pid)
		args := []string{
			"dockerd", "-p", "docker.pid", "--config-file=daemon.json", "-H",
			"unix://" + lab.WriteFile(t, filepath.Join(dir, cmp.Or(p.socket, pid+".sock")), ""),
		}
		lab.WriteFile(t, home+"/cmdline", strings.Join(args, "\x00")+"\x00")
		lab.WriteFile(t, home+"/status", fmt.Sprintf("Uid:\t%[1]s\t%[1]s\t%[1]s\t%[1]s\nNSpid:\t%s%s\n", cmp.Or(p.uid, "0"), pid, p.nsPID))
		lab.WriteFile(t, home+"/docker.pid", cmp.Or(p.pidfile, pid))
		lab.Must(t, errors.Join(os.Symlink(cmp.Or(p.exe, "/usr/bin/dockerd"), home+"/exe"), os.Symlink(home, home+"/cwd")))
	}
	return dir
}

func TestFind(t *testing.T) {
	const ours = "engine.sock"
	for name, c := range map[string]struct {
		processes []process
		search    Search
		want      string
	}{
		"by its socket":  {processes: []process{{}, {socket: ours}}, want: "101 /101/daemon.json /engine.sock"},
		"the only one":   {processes: []process{{}}, search: Search{Sole: true}, want: "100 /100/daemon.json /100.sock"},
		"one of several": {processes: []process{{}, {}}, search: Search{Sole: true}, want: "several daemons"},
		"by its pid file": {
			processes: []process{{}, {}}, search: Search{PIDFile: "/101/docker.pid"}, want: "101 /101/daemon.json /101.sock",
		},
		"none runs":             {search: Search{Sole: true}, want: "0 /etc/docker/daemon.json"},
		"another engine's":      {processes: []process{{}}, want: ErrElsewhere.Error()},
		"a user's process":      {processes: []process{{uid: "1000", socket: ours}}, want: ErrElsewhere.Error()},
		"in a container":        {processes: []process{{nsPID: "\t1", socket: ours}}, want: ErrElsewhere.Error()},
		"only named so":         {processes: []process{{exe: "/bin/sleep", socket: ours}}, want: ErrElsewhere.Error()},
		"between fork and exec": {processes: []process{{pidfile: "101", socket: ours}, {socket: ours}}, want: "101 /101/daemon.json"},
		"a file that is given": {
			processes: []process{{socket: ours}}, search: Search{ConfigFile: "/srv/none.json"}, want: "100 /srv/none.json",
		},
	} {
		dir := fakeProc(t, c.processes...)
		if c.search.PIDFile != "" {
			c.search.PIDFile = dir + c.search.PIDFile
		}
		c.search.proc, c.search.Engine = dir, docker.NewTarget().At(filepath.Join(dir, ours))
		d, err := Find(c.search)
		got := fmt.Sprint(err)
		if err == nil {
			got = strings.NewReplacer(dir, "", "unix://", "").Replace(fmt.Sprint(d.PID, " ", d.Path, " ", d.Engine.Host()))
		}
		lab.Contains(t, name+": "+got, name+": "+c.want)
	}
}
