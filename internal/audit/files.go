package audit

import (
	"safe-ipam/internal/finding"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
	"safe-ipam/internal/text"
)

// loadCommand changes no setting, but reads the files as each set does.
const loadCommand = "sudo safe-ipam set EXCLUDE_FROM+=  # loads the files as they are now"

// auditFiles reports the operator's files that cannot be used as they are now, or that nothing has loaded.
func (a *audit) auditFiles() {
	files := a.settings.Files
	unfollowed := a.plugin != nil && !a.status.FilesFollowed
	then := []string{"# mend the file, and it is loaded by itself"}
	if unfollowed {
		then = []string{"# mend the file, and then:", loadCommand}
	}
	if unfollowed && a.sources.ComparesFiles {
		now := site.Reread(settings.RecordOf(a.status.InForce(), files)).Files
		if now.Differ(files.Digest) {
			a.add(finding.FilesNotLoaded.With(), loadCommand)
		}
		files = now
	}
	if files.SettingsProblem != "" {
		bad := finding.BadSettingsFile.With(files.SettingsProblem)
		bad.File = settings.File
		a.add(bad, then...)
	}
	for _, f := range files.Ranges {
		if f.Problem == "" {
			continue
		}
		bad, fix := finding.BadRangeFile.With(f.Problem), then
		if len(f.Ranges) > 0 {
			bad = finding.OutdatedRangeFile.With(f.Problem, text.Count(len(f.Ranges), "range"))
		}
		if f.Gone {
			fix = []string{site.ForgetCommand(f.Path) + "  # if it is not to count any more; otherwise put it back"}
		}
		bad.File = f.Path
		a.add(bad, fix...)
	}
}
