package dockerd

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/prometheus/procfs"

	"safe-ipam/internal/file"
)

// A Supervisor is what would notice the end of a dockerd, other than systemd. It would start a second dockerd beside
// the one that takes its place, or lose track of the new one, or end too. It is named for use inside a sentence.
type Supervisor string

// The supervisors that are not named by their program.
const (
	Unsupervised Supervisor = ""
	OpenRC       Supervisor = "OpenRC"
	// Container is one that ends when dockerd does.
	Container Supervisor = "its container"
	Script    Supervisor = "a script's loop"
)

// openRCMark exists while OpenRC takes its service docker to be running.
const openRCMark = "/run/openrc/started/docker"

var (
	// isManager matches the supervisors that have many children. One that has dockerd alone is known by its only child.
	isManager = regexp.MustCompile(`^(supervisord|runsv|procd|dinit|finit|shepherd|pebble|circusd|PM2.*)$`).MatchString
	isShell   = regexp.MustCompile(`^(sh|ash|bash|dash|ksh|zsh|busybox)$`).MatchString
	// isLauncher matches the programs that wait for a child, and then only end.
	isLauncher = regexp.MustCompile(`^(sudo|su|doas|runuser|nsenter|unshare|setsid|timeout|flock|` +
		`script|screen|SCREEN|tmux.*|sshd.*|login|tini|docker-init|dumb-init|catatonit)$`).MatchString
	hasLoop = regexp.MustCompile(`(?s)\b(while|until)\b.*\bdo\b|\bfor\b.*\bdo\b.*\bdockerd\b.*\bdone\b`).MatchString
)

// Supervisor finds the supervisor of the running dockerd. It takes root.
func (d Daemon) Supervisor() (Supervisor, error) {
	env, err := d.process.Environ()
	if err != nil {
		return "", fmt.Errorf("reading dockerd's environment: %w", err)
	}
	_, unmarked := os.Lstat(openRCMark)
	switch {
	case d.Flags.Wrapped():
		return Container, nil
	case unmarked == nil || slices.ContainsFunc(env, func(variable string) bool { return strings.HasPrefix(variable, "RC_SVCNAME=") }):
		return OpenRC, nil
	}
	tree, err := readProcessTree()
	if err != nil {
		return "", fmt.Errorf("reading the processes: %w", err)
	}
	return tree.supervisorOf(d.PID, script), nil
}

// A processTree holds processes by their ids.
type processTree map[int]processEntry

type processEntry struct {
	name   string
	parent int
}

func readProcessTree() (processTree, error) {
	all, err := procfs.AllProcs()
	tree := processTree{}
	for _, p := range all {
		if stat, err := p.Stat(); err == nil && stat.State != "Z" { // Else it has ended.
			tree[p.PID] = processEntry{stat.Comm, stat.PPID}
		}
	}
	return tree, err
}

// supervisorOf climbs from a process through the ancestors that wait for it.
// Script returns what a shell runs, or nothing for any other program.
func (t processTree) supervisorOf(pid int, script func(pid int) string) Supervisor {
	for ; pid != 1; pid = t[pid].parent {
		parentID := t[pid].parent
		parent, seen := t[parentID]
		switch text := script(parentID); {
		case !seen:
			return Unsupervised
		case isManager(parent.name):
			return Supervisor(parent.name)
		case t.hasSibling(pid), len(strings.Fields(text)) == 1: // A shell with no argument is a person's.
			return Unsupervised
		case hasLoop(text):
			return Script
		case text != "" || isLauncher(parent.name): // What waits for the parent decides.
		case parentID == 1: // It has only adopted an orphan.
			return Unsupervised
		default:
			return Supervisor(parent.name)
		}
	}
	return Container
}

// hasSibling reports whether a process's parent has other children than that and containerd's shims, which
// a first process adopts.
func (t processTree) hasSibling(pid int) bool {
	for id, other := range t {
		if id != pid && other.parent == t[pid].parent && !strings.HasPrefix(other.name, "containerd-shim") {
			return true
		}
	}
	return false
}

// script returns a shell's command line, and the file that it runs.
func script(pid int) string {
	p, _ := procfs.NewProc(pid) // One that has ended has no command line.
	args, _ := p.CmdLine()
	if len(args) == 0 || !isShell(strings.TrimPrefix(filepath.Base(args[0]), "-")) {
		return ""
	}
	text := strings.Join(args, " ")
	if i := slices.IndexFunc(args[1:], func(arg string) bool { return !strings.HasPrefix(arg, "-") }); i >= 0 {
		content, _ := file.Read(absolute(p, args[1+i])) // After -c it is no file.
		text += "\n" + string(content)
	}
	return text
}
