package dockerd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"safe-ipam/internal/daemonjson"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/text"
)

// A Search says which daemon is meant.
type Search struct {
	Engine engine.Target
	// ConfigFile and PIDFile overrule what is found.
	ConfigFile, PIDFile string
	// Sole takes this machine's only daemon, wherever Engine points.
	Sole bool
}

// A Daemon is a dockerd of this machine.
type Daemon struct {
	Config
	// PID is zero if it is not running.
	PID int
	// Engine leads to its API.
	Engine engine.Target
}

// ErrElsewhere means that the engine is not known to run on this machine.
var ErrElsewhere = errors.New("the engine's dockerd is not found on this machine")

// Find returns the daemon. If none runs, that is the one that would start.
func Find(s Search) (Daemon, error) {
	if s.PIDFile != "" {
		d, _ := describe(pidIn(s.PIDFile), s)
		return d, nil
	}
	all := running(s)
	if i := slices.IndexFunc(all, func(d Daemon) bool { return d.listensAt(s.Engine.Socket()) }); i >= 0 {
		return all[i], nil
	}
	switch {
	case s.Sole && len(all) == 1:
		return all[0], nil
	case s.Sole && len(all) > 1 && s.ConfigFile == "":
		return Daemon{}, errors.New("several daemons run on this machine; name one with --pidfile")
	case !s.Sole && s.ConfigFile == "" && !s.Engine.IsDefault():
		return Daemon{}, ErrElsewhere
	}
	d, _ := describe(0, s)
	return d, nil
}

// running returns the processes that are dockerd and are named by their own pid files, which
// a child that is between fork and exec is not.
func running(s Search) (all []Daemon) {
	for _, pid := range pids() {
		if d, pidfile := describe(pid, s); pidIn(pidfile) == pid {
			all = append(all, d)
		}
	}
	return all
}

func pids() (found []int) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, _ := strconv.Atoi(entry.Name()); commandLine(pid) != nil {
			found = append(found, pid)
		}
	}
	return found
}

// AnyRunning reports whether any process here is a dockerd.
func AnyRunning() bool {
	return len(pids()) > 0
}

func pidIn(path string) int {
	content, _ := text.ReadFile(path)
	pid, _ := strconv.Atoi(strings.TrimSpace(string(content)))
	return pid
}

// commandLine returns that of a process, if it is root's dockerd and in no container. Anyone can
// give a process that name, and root is about to edit the file that it names, or run its program.
func commandLine(pid int) []string {
	dir := fmt.Sprintf("/proc/%d/", pid)
	line, _ := os.ReadFile(dir + "cmdline")
	args := strings.Split(strings.TrimSuffix(string(line), "\x00"), "\x00")
	isDockerd := func(path string) bool { return strings.HasPrefix(filepath.Base(path), "dockerd") }
	if !isDockerd(args[0]) {
		return nil
	}
	status, _ := os.ReadFile(dir + "status")
	program, err := os.Readlink(dir + "exe") // Only root can.
	if !strings.Contains(string(status), "\nUid:\t0\t0\t") || !strings.Contains(string(status), fmt.Sprintf("\nNSpid:\t%d\n", pid)) || err == nil && !isDockerd(program) {
		return nil
	}
	return args
}

func describe(pid int, s Search) (_ Daemon, pidfile string) {
	args := commandLine(pid)
	if args == nil {
		return Daemon{Config: ReadConfig(Flags{}, s.ConfigFile), Engine: s.Engine}, ""
	}
	absolute := func(path string) string {
		if path == "" || filepath.IsAbs(path) {
			return path
		}
		dir, _ := os.Readlink(fmt.Sprintf("/proc/%d/cwd", pid))
		return filepath.Join(dir, path)
	}
	flags := ParseFlags(args[1:])
	d := Daemon{Config: ReadConfig(flags, cmp.Or(s.ConfigFile, absolute(last(flags.Values(configFile))))), PID: pid, Engine: s.Engine}
	if sockets := d.Sockets(); len(sockets) > 0 && !d.listensAt(s.Engine.Socket()) && d.listensAt(sockets[0]) {
		d.Engine = s.Engine.At(sockets[0])
	}
	return d, absolute(cmp.Or(last(d.Values(pidFile)), "/var/run/docker.pid"))
}

func (d Daemon) listensAt(socket string) bool {
	wanted, err := os.Stat(socket)
	return err == nil && slices.ContainsFunc(d.Sockets(), func(path string) bool {
		own, err := os.Stat(path)
		return err == nil && os.SameFile(own, wanted)
	})
}

// Running reports whether the process is still there.
func (d Daemon) Running() bool {
	return commandLine(d.PID) != nil
}

// Reload has it read its file again. The signal would end a daemon that is still starting.
func (d Daemon) Reload() error {
	process, err := os.FindProcess(d.PID) // This holds on to the process, whatever becomes of its id.
	if err != nil || !d.Running() {
		return errors.Join(err, errors.New("dockerd has stopped"))
	}
	defer func() { _ = process.Release() }()
	if err := process.Signal(syscall.SIGHUP); err != nil {
		return fmt.Errorf("reloading dockerd: %w", err)
	}
	return nil
}

// Objection returns what the running dockerd's own program has against its flags and its file
// as they are now. Asking takes root, and Docker before 23 cannot say much.
func (d Daemon) Objection(ctx context.Context) string {
	if d.PID == 0 || os.Geteuid() != 0 {
		return ""
	}
	objection, able := d.validate(ctx)
	if !able && !d.File.IsBareJSON() {
		return d.Path + " is empty or has a byte-order mark, which Docker before 23 cannot read; make it plain JSON, if only {}"
	}
	return objection
}

// ObjectionTo is Objection for other content in the file. If no dockerd runs, the one on the PATH is asked.
func (d Daemon) ObjectionTo(ctx context.Context, content []byte) (string, error) {
	draft, err := os.CreateTemp("", "daemon.json-*")
	if err != nil {
		return "", err
	}
	defer func() { _ = os.Remove(draft.Name()) }()
	_, err = draft.Write(content)
	if err := errors.Join(err, draft.Close()); err != nil {
		return "", err
	}
	objection, _ := d.validate(ctx, "--"+configFile.Flag(), draft.Name())
	return strings.ReplaceAll(objection, draft.Name(), d.Path), nil
}

// validate also reports whether the program is new enough to be asked.
func (d Daemon) validate(ctx context.Context, more ...string) (objection string, able bool) {
	program, dir := "dockerd", ""
	if d.PID != 0 && os.Geteuid() == 0 {
		program, dir = fmt.Sprintf("/proc/%d/exe", d.PID), fmt.Sprintf("/proc/%d/cwd", d.PID)
	}
	cmd := exec.CommandContext(ctx, program, slices.Concat([]string{"--validate"}, d.Flags.args, more)...)
	cmd.Dir = dir
	output, err := cmd.CombinedOutput()
	switch {
	case !errors.As(err, new(*exec.ExitError)) || ctx.Err() != nil:
		return "", true
	case strings.Contains(string(output), "unknown flag: --validate"):
		return "", false
	}
	return strings.Join(strings.Fields(string(output)), " "), true
}

// Reading returns the daemon that reads a file, or else one that would, with no flags.
func Reading(path string, file *daemonjson.File, target engine.Target) Daemon {
	absolute, _ := filepath.Abs(path)
	info, _ := os.Stat(path)
	for _, d := range running(Search{Engine: target}) {
		if theirs, _ := os.Stat(d.Path); d.Path == absolute || os.SameFile(info, theirs) {
			d.Config = Config{Flags: d.Flags, Path: path, File: file}
			return d
		}
	}
	return Daemon{Config: Config{Path: path, File: file}, Engine: target}
}
