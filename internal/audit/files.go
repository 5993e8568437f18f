package audit

import (
	"fmt"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
	"safe-ipam/internal/text"
)

// loadCommand changes no setting, but reads the files as each set does.
const loadCommand = "sudo safe-ipam set EXCLUDE_FROM+=  # loads the files as they are now"

// auditFiles reports those that cannot be used as they are now, or that nothing has loaded.
func (a *audit) auditFiles(opts Options) {
	files, unfollowed := a.settings.Files, a.plugin != nil && !a.status.FilesFollowed
	then := []string{"# mend the file, and it is loaded by itself"}
	if unfollowed {
		then = []string{"# mend the file, and then:", loadCommand}
	}
	if unfollowed && opts.SeesFiles && opts.Wanted == nil {
		_, now := site.Load(a.status.InForce(), files)
		if now.Differ(files.Digest) {
			a.found(api.FilesNotLoaded, api.Warning, "the driver has not been given the settings file and the range files as they are now, since only an agent that runs on the host follows them", loadCommand)
		}
		files = now
	}
	if files.SettingsProblem != "" {
		a.Findings = append(a.Findings, api.Finding{
			Code: api.BadSettingsFile, Severity: api.Error, File: settings.File,
			Message: files.SettingsProblem + "; the values that it had last still hold", Fix: then,
		})
	}
	for _, f := range files.Ranges {
		finding := api.Finding{Code: api.BadRangeFile, Severity: api.Error, File: f.Path, Message: f.Problem + "; none of its ranges counts", Fix: then}
		if len(f.Ranges) > 0 {
			finding.Message = fmt.Sprintf("%s; it still counts with the %s that it had last", f.Problem, text.Count(len(f.Ranges), "range"))
		}
		if f.Gone {
			finding.Fix = []string{site.ForgetCommand(f.Path) + "  # if it is not to count any more; otherwise put it back"}
		}
		if f.Problem != "" {
			a.Findings = append(a.Findings, finding)
		}
	}
}
