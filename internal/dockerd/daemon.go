package dockerd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/moby/client/pkg/versions"
	"github.com/prometheus/procfs"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/file"
)

// A Search says which dockerd is meant.
type Search struct {
	Engine docker.Target
	// ConfigFile and PIDFile overrule what is found.
	ConfigFile, PIDFile string
	// Sole takes this machine's only dockerd, wherever Engine points.
	Sole bool

	proc string // in place of /proc
}

// A Daemon is a dockerd of this machine.
type Daemon struct {
	Config
	// PID is zero if it is not running.
	PID     int
	process procfs.Proc
	pidFile string
	// Engine leads to its API.
	Engine docker.Target
}

// ErrElsewhere means that dockerd is not known to run on this machine.
var ErrElsewhere = errors.New("dockerd is not found on this machine")

// Find returns dockerd. If none runs, that is the one that would start.
func Find(s Search) (Daemon, error) {
	if s.PIDFile != "" {
		p, _ := s.procs().Proc(pidIn(s.PIDFile)) // It may not be running.
		return s.describe(p), nil
	}
	// Looking through all processes would take longer than the rest of a status.
	if d := s.describe(s.usual()); d.PID != 0 && d.PID == pidIn(d.pidFile) && d.listensAt(s.Engine.Socket()) {
		return d, nil
	}
	all := s.running()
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
	return s.describe(procfs.Proc{}), nil
}

func (s Search) procs() procfs.FS {
	procs, _ := procfs.NewFS(cmp.Or(s.proc, procfs.DefaultMountPoint)) // Without it, no process is found.
	return procs
}

// usualPIDFile is dockerd's, unless it is told otherwise.
const usualPIDFile = "/var/run/docker.pid"

// usual returns the process that the usual pid file names. It need not be a dockerd.
func (s Search) usual() procfs.Proc {
	p, _ := s.procs().Proc(pidIn(usualPIDFile))
	return p
}

// candidates returns the processes that are a dockerd.
func (s Search) candidates() procfs.Procs {
	all, _ := s.procs().AllProcs()
	return slices.DeleteFunc(all, func(p procfs.Proc) bool { return commandLine(p) == nil })
}

// AnyRunning reports whether any process here is a dockerd.
func AnyRunning() bool {
	return commandLine(Search{}.usual()) != nil || len(Search{}.candidates()) > 0
}

// running returns the daemons that are named by their own pid files, which a child that is
// between fork and exec is not.
func (s Search) running() (all []Daemon) {
	for _, p := range s.candidates() {
		if d := s.describe(p); pidIn(d.pidFile) == p.PID {
			all = append(all, d)
		}
	}
	return all
}

// commandLine returns the arguments of a process, if it is root's dockerd and in no container. Anyone can
// give a process that name, and root is about to edit the file that it names, or run its program.
func commandLine(p procfs.Proc) []string {
	isDockerd := func(path string) bool { return strings.HasPrefix(filepath.Base(path), "dockerd") }
	args, _ := p.CmdLine()
	if p.PID == 0 || len(args) == 0 || !isDockerd(args[0]) {
		return nil
	}
	status, err := p.NewStatus()
	program, _ := p.Executable() // Only root can.
	if err != nil || status.UIDs[0] != 0 || status.UIDs[1] != 0 || len(status.NSpids) != 1 || program != "" && !isDockerd(program) {
		return nil
	}
	return args
}

func (s Search) describe(p procfs.Proc) Daemon {
	d := Daemon{Config: configOf(p, s.ConfigFile), Engine: s.Engine}
	if commandLine(p) == nil {
		return d
	}
	d.PID, d.process = p.PID, p
	if sockets := d.Sockets(); len(sockets) > 0 && !d.listensAt(s.Engine.Socket()) && d.listensAt(sockets[0]) {
		d.Engine = s.Engine.At(sockets[0])
	}
	d.pidFile = cmp.Or(s.PIDFile, absolute(p, cmp.Or(last(d.Values(pidFile)), usualPIDFile)))
	return d
}

// Search returns the search that finds this dockerd, or the one that takes its place.
func (d Daemon) Search() Search {
	return Search{Engine: d.Engine, ConfigFile: d.Path, PIDFile: d.pidFile}
}

// configOf returns the settings of a process, if it is a dockerd, with another file if one is given.
func configOf(p procfs.Proc, given string) Config {
	var flags Flags
	if args := commandLine(p); args != nil {
		flags = ParseFlags(args[1:])
	}
	return ReadConfig(flags, cmp.Or(given, absolute(p, flags.ConfigFile())))
}

func absolute(p procfs.Proc, path string) string {
	if path == "" || filepath.IsAbs(path) {
		return path
	}
	dir, _ := p.Cwd()
	return filepath.Join(dir, path)
}

func pidIn(path string) int {
	content, _ := file.Read(path)
	pid, _ := strconv.Atoi(strings.TrimSpace(string(content)))
	return pid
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
	return d.PID != 0 && commandLine(d.process) != nil
}

// Run tells this run of dockerd from all others, in any boot. It is empty if none is under way.
func (d Daemon) Run() string {
	if !d.Running() {
		return ""
	}
	stat, _ := d.process.Stat()
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return fmt.Sprintf("%.8s/%d/%d", boot, d.PID, stat.Starttime)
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

// Validate returns an error if dockerd objects to another file in place of its own.
// If none runs, the one on the PATH is asked.
func (d Daemon) Validate(ctx context.Context, next *File) error {
	const patience = 20 * time.Second
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var objection string
	if err := file.WithTemp(next.Bytes(), func(draft string) {
		objection, _ = d.validate(ctx, "--"+configFile.Flag(), draft)
		objection = strings.ReplaceAll(objection, draft, d.Path)
	}); err != nil || objection == "" {
		return err
	}
	return fmt.Errorf("dockerd would not start with the result; mend what it says, and run this again: %s", objection)
}

// Install replaces the file and returns the name of the old one, unless dockerd objects to the next.
func (d Daemon) Install(ctx context.Context, next *File) (backup string, _ error) {
	if err := d.Validate(ctx, next); err != nil {
		return "", err
	}
	// Put back after the guard is off, a backup that named it would keep dockerd from starting.
	var kept []byte
	if len(d.OtherAuthorizers()) < len(d.InFile(Authorizers)) {
		kept = d.File.WithList(string(Authorizers), d.OtherAuthorizers()).Bytes()
	}
	backup, err := d.File.BackUp(kept)
	if err != nil {
		return "", err
	}
	return backup, next.Save()
}

// program returns the one that runs, if this user may run it, and else the one on the PATH.
func (d Daemon) program() (path, dir string) {
	if d.PID != 0 && os.Geteuid() == 0 {
		return fmt.Sprintf("/proc/%d/exe", d.PID), fmt.Sprintf("/proc/%d/cwd", d.PID)
	}
	return "dockerd", ""
}

// A Version is the first two numbers of dockerd's version, or empty if the numbers are not known.
type Version string

// VersionIn returns the first version that a text names.
func VersionIn(text string) Version {
	return Version(regexp.MustCompile(`\d+\.\d+`).FindString(text))
}

// Before reports whether it is known to be older than a release.
func (v Version) Before(release string) bool {
	return v != "" && versions.LessThan(string(v), release)
}

// Version asks the program, since the API may be blocked or down.
func (d Daemon) Version(ctx context.Context) Version {
	program, _ := d.program()
	banner, _ := exec.CommandContext(ctx, program, "--version").Output()
	return VersionIn(string(banner))
}

// validate also reports whether the program is new enough to be asked.
func (d Daemon) validate(ctx context.Context, more ...string) (objection string, able bool) {
	program, dir := d.program()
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

// ForFile returns dockerd that reads a file, or else one that would, with no flags.
func ForFile(path string, given *File, target docker.Target) Daemon {
	absolute, _ := filepath.Abs(path)
	info, _ := os.Stat(path)
	for _, d := range (Search{Engine: target}).running() {
		if theirs, _ := os.Stat(d.Path); d.Path == absolute || os.SameFile(info, theirs) {
			d.Config = Config{Flags: d.Flags, Path: path, File: given}
			return d
		}
	}
	return Daemon{Config: Config{Path: path, File: given}, Engine: target}
}

// Wrapped returns the settings of the dockerd that wrap has started, by way of whatever entrypoint, if it runs.
func Wrapped() (_ Config, found bool) {
	for _, p := range (Search{}).candidates() {
		if c := configOf(p, ""); c.Flags.Wrapped() {
			return c, true
		}
	}
	return Config{}, false
}

// CheckFile returns an error unless Path is the very file that the running dockerd reads.
func (d Daemon) CheckFile() error {
	own := configOf(d.process, "")
	ours, _ := os.Stat(d.Path)
	theirs, err := os.Stat(fmt.Sprintf("/proc/%d/root%s", d.PID, own.Path))
	switch {
	case d.PID == 0 || os.SameFile(ours, theirs) ||
		own.Path == d.Path && (ours == nil && theirs == nil || errors.Is(err, fs.ErrPermission)):
		return nil
	case own.Path == d.Path:
		return fmt.Errorf(
			"dockerd has a file system of its own, where %s is another file; run this there, with 'sudo nsenter --mount --target %d'",
			d.Path, d.PID)
	}
	return fmt.Errorf("the running dockerd reads %s, and not %s; leave out --config-file, or for another daemon add its --pidfile",
		own.Path, d.Path)
}
