package site

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"regexp"
	"strings"

	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
)

// ReadSettings returns the values of a settings file, or with an error the values that it had last.
func ReadSettings(path string, last settings.Raw) (settings.Raw, error) {
	content, unfinished, err := readSettingsText(path)
	switch isEmpty := errors.Is(err, fs.ErrNotExist) || errors.Is(err, errEmpty); {
	case isEmpty && len(last) == 0:
		return nil, nil
	case isEmpty:
		return last, fmt.Errorf("%s is empty or gone; write it again, or to let go of its values, write only a # comment in it", path)
	case err != nil:
		return last, err
	}
	values, final, err := parseSettings(content)
	if err != nil {
		return last, fmt.Errorf("%s %w", path, err)
	}
	for _, name := range settings.AllNames() {
		was, had := last[name]
		now, has := values[name]
		isDropped := had && !has
		isCutShort := name == final && now != was && strings.HasPrefix(was, now)
		if (isDropped || isCutShort) && unfinished != "" {
			return last, fmt.Errorf("%s looks half written, since it no longer has all of %s and %s", path, name, unfinished)
		}
	}
	return values, nil
}

// readSettingsText returns the file's text with every line break as \n, and what suggests that there is more to come.
func readSettingsText(path string) (content, unfinished string, _ error) {
	if err := checkRegular(path); err != nil {
		return "", "", err
	}
	var raw []byte
	unfinished, err := readText(path, maxSettingsFile, func(r io.Reader) (err error) {
		raw, err = io.ReadAll(r)
		return err
	})
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(raw)), unfinished, err
}

var (
	comment    = regexp.MustCompile(`(^|\s)#.*`)
	assignment = regexp.MustCompile(`^(?:export\s+)?(?:SAFE_IPAM_)?([^\s=+]+)\s*\+?=\s*(.*)$`)
)

// parseSettings returns the values, and the name on the last line. A list that is given twice adds up.
func parseSettings(content string) (values settings.Raw, final settings.Name, _ error) {
	lines := map[settings.Name][]string{}
	for i, line := range strings.Split(content, "\n") {
		line = strings.TrimSpace(comment.ReplaceAllString(line, ""))
		if line == "" {
			continue
		}
		name, value, err := parseAssignment(line)
		if err != nil {
			return nil, "", fmt.Errorf("line %d: %w", i+1, err)
		}
		final = name
		lines[name] = append(lines[name], value)
	}
	values = settings.Raw{}
	for name, given := range lines {
		var err error
		if values[name], err = name.Sum(given); err != nil {
			return nil, "", fmt.Errorf("is too long: %w", err)
		}
	}
	return values, final, nil
}

func parseAssignment(line string) (_ settings.Name, value string, _ error) {
	parts := assignment.FindStringSubmatch(line)
	if parts == nil {
		return "", "", fmt.Errorf("%s is not NAME=VALUE; for a long list, repeat NAME= on each line", text.Quote(line))
	}
	name, value := settings.Name(parts[1]), parts[2]
	switch name {
	case settings.ProtectHost:
		return "", "", fmt.Errorf("%s is for 'safe-ipam protect' and 'unprotect' to set; remove this line", name)
	case settings.ExcludeFrom:
		paths := settings.SplitPaths(value)
		for i, path := range paths {
			if !filepath.IsAbs(path) {
				paths[i] = filepath.Join(settings.Dir, path)
			}
		}
		value = strings.Join(paths, ",")
	}
	return name, value, name.Check(value)
}
