package protect

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"safe-ipam/internal/audit"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/file"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/systemd"
)

const recordFormat = 1

// A record holds what protect has changed, for unprotect and for the run after one that was killed.
// Each change is recorded before it is made, and undoing one that was never made does nothing.
type record struct {
	Format int `json:"format"`
	// NoFile says that there was no daemon.json.
	NoFile bool `json:"no_file,omitempty"`
	// EmptyFile holds the bytes of a daemon.json that set nothing, whose layout no edit can keep.
	EmptyFile []byte `json:"empty_file,omitzero"`
	Edits     []edit `json:"edits,omitempty"`
	// LeavesFile says that daemon.json is its owner's to edit.
	LeavesFile bool `json:"leaves_file,omitempty"`
	// Referenced holds the addresses that references named when the pools were changed, and that networks may not get again.
	Referenced []netip.Addr `json:"referenced,omitempty"`
	// Due names a run of dockerd that has to end, since ingress was taken off docker_gwbridge.
	Due      string                   `json:"due,omitempty"`
	Driver   part                     `json:"driver,omitzero"`
	Agent    part                     `json:"agent,omitzero"`
	Settings map[settings.Name]change `json:"settings,omitempty"`
	Guard    bool                     `json:"guard,omitempty"`
	// Deferred is what was asked for while dockerd was not running.
	Deferred *Request `json:"deferred,omitempty"`
	// Restart is there from just before one until all containers run again.
	Restart *restartRecord `json:"restart,omitempty"`
	// LiveRestore says that release 8ba3abb has turned that on for the restart.
	LiveRestore bool `json:"live_restore,omitempty"`
}

// A part is the driver or the agent.
type part struct {
	// Added says that protect has installed it, and InUse that it has done so or has found it.
	Added bool `json:"added,omitempty"`
	InUse bool `json:"in_use,omitempty"`
}

type edit struct {
	dockerd.Edit
	// Run names the run of dockerd, if one was under way.
	Run string `json:"run,omitempty"`
}

type change struct {
	Before string `json:"before"`
	After  string `json:"after"`
}

type restartRecord struct {
	// Of names the run of dockerd that it ends. Unit is to be started if no dockerd runs.
	Of   string       `json:"of"`
	Unit systemd.Unit `json:"unit,omitempty"`
	// Time is after the last start of each container that is to be started again.
	Time time.Time `json:"time,omitzero"`
	// Stopped holds the containers to start afterwards, and Carried the containers that are to run on.
	// Paused holds the containers of both that were.
	Stopped []string `json:"stopped,omitempty"`
	Carried []string `json:"carried,omitempty"`
	Paused  []string `json:"paused,omitempty"`
}

func (r restartRecord) containers() []string {
	return slices.Concat(r.Stopped, r.Carried)
}

// readRecord returns one with no format if there is none.
func readRecord(c dockerd.Config) (r record, _ error) {
	content, err := os.ReadFile(c.ProtectFile())
	if errors.Is(err, fs.ErrNotExist) {
		return firstRecord(c.File), nil
	}
	if err == nil {
		err = json.Unmarshal(content, &r)
	}
	switch {
	case err != nil || r.Format < 1:
		return record{}, fmt.Errorf(
			"%s, the record of what protect has changed, cannot be read (%w); delete it to go on, and unprotect then leaves %s as it is",
			c.ProtectFile(), cmp.Or(err, errors.New("it has no format")), c.Path)
	case r.Format > recordFormat:
		return record{}, fmt.Errorf("%s was written by a newer safe-ipam; run that one", c.ProtectFile())
	}
	return r, nil
}

func firstRecord(f *dockerd.File) record {
	r := record{NoFile: f.IsAbsent()}
	if !f.IsAbsent() && f.IsEmpty() {
		r.EmptyFile = f.Bytes()
	}
	return r
}

func (r record) exists() bool { return r.Format != 0 }

func (r *record) write(c dockerd.Config) error {
	r.Format = recordFormat
	content, _ := json.MarshalIndent(r, "", "  ") // None of its types can fail.
	path := c.NextProtectFile()
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), file.Replace(path, append(content, '\n'), 0o644)); err != nil {
		return fmt.Errorf("nothing is changed without a record, and that cannot be written: %w", err)
	}
	return nil
}

// noteSetting keeps the value from before the first change, unless someone else has changed it since.
func (r *record) noteSetting(name settings.Name, now, next string) {
	if r.Settings == nil {
		r.Settings = map[settings.Name]change{}
	}
	if earlier, known := r.Settings[name]; known && name.Same(now, earlier.After) {
		now = earlier.Before
	}
	r.Settings[name] = change{now, next}
}

// during returns the edits that were made while dockerd had this run, and the others.
func (r record) during(run string) (those, others []edit) {
	for _, e := range r.Edits {
		if run != "" && e.Run == run {
			those = append(those, e)
		} else {
			others = append(others, e)
		}
	}
	return those, others
}

// readBy returns a dockerd's settings without the edits that it has yet to read.
func (r record) readBy(d dockerd.Daemon) dockerd.Config {
	unread, _ := r.during(d.Run())
	return without(d.Config, unread)
}

func without(c dockerd.Config, edits []edit) dockerd.Config {
	var plain []dockerd.Edit
	for _, e := range edits {
		plain = append(plain, e.Edit)
	}
	return c.With(c.File.Undone(plain))
}

// undo takes edits out of daemon.json. A file that sets nothing then becomes what it was before: absent, or the same bytes.
func (r record) undo(c dockerd.Config, edits []edit) error {
	c = dockerd.ReadConfig(c.Flags, c.Path)
	if c.FileErr != nil || c.File.IsAbsent() {
		return c.FileErr
	}
	switch undone := without(c, edits).File; {
	case undone.IsEmpty() && r.NoFile:
		return c.File.Remove()
	case c.File.EditsTo(undone) == nil:
		return nil
	case undone.IsEmpty() && r.EmptyFile != nil:
		empty, err := dockerd.Parse(c.Path, r.EmptyFile)
		if err != nil {
			return err
		}
		return empty.Save()
	default:
		return undone.Save()
	}
}

// plus returns a request with a later one laid over it.
func (r *Request) plus(later Request) Request {
	sum := Request{settings.Raw{}, later.Guard, later.Unsupervised}
	if r != nil {
		maps.Copy(sum.Settings, r.Settings)
		sum.Guard = sum.Guard || r.Guard
		sum.Unsupervised = sum.Unsupervised || r.Unsupervised
	}
	maps.Copy(sum.Settings, later.Settings)
	return sum
}

func (r *Request) equal(other Request) bool {
	return r.Guard == other.Guard && r.Unsupervised == other.Unsupervised && maps.Equal(r.Settings, other.Settings)
}

// Describe returns what a dockerd's process and files show, for an audit. Stopped says that dockerd is known not to run.
func Describe(ctx context.Context, d dockerd.Daemon, stopped bool) audit.Dockerd {
	r, err := readRecord(d.Config)
	known := audit.Dockerd{
		Stopped:    stopped,
		Protecting: r.exists() || err != nil && !errors.Is(err, fs.ErrPermission),
		Guarded:    d.Guard() != "",
	}
	if known.Guarded && d.PID != 0 {
		known.Guarded = docker.ProbeGuard(ctx, d.Engine).State == docker.Guarded
	}
	if d.FileErr != nil || d.PID == 0 && d.File.IsAbsent() && !stopped { // as from inside a container
		return known
	}
	known.Next = new(d.NextRanges())
	known.WrotePools = !r.LeavesFile && slices.ContainsFunc(r.Edits, func(e edit) bool { return e.Key == string(dockerd.Pools) })
	known.BuiltInPools, _ = r.readBy(d).Pools()
	return known
}
