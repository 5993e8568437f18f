// Package site reads the files that an administrator keeps for a fleet: the settings file, and the
// lists of the site's ranges. A file that is bad, half written or gone counts as it did when it was last good.
package site

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/site/rangefile"
	"safe-ipam/internal/text"
)

// read returns what the files hold for a driver that has a record.
func read(record settings.Record) settings.Files {
	values, err := ReadSettings(settings.File, record.Stored.File)
	inForce := record.Stored.Filed(values).InForce()
	files := settings.Files{Settings: values, Ranges: ReadRanges(inForce, record.Files.Ranges)}
	if err != nil {
		files.SettingsProblem = err.Error()
	}
	return files.Sealed()
}

// Reread is for a command that has no driver to ask. It returns the record that a driver would come to now.
func Reread(last settings.Record) settings.Record {
	return last.WithFiles(read(last))
}

// roots returns the files and folders of ranges that count under some settings.
func roots(values settings.Raw) []string {
	return append(settings.SplitPaths(values[settings.ExcludeFrom]), settings.RangeDir)
}

// leftover matches the names that editors, downloads and package managers leave in a folder.
var leftover = regexp.MustCompile(`^[.#~]|(~|\.(bak|orig|old|save|swp|tmp|part|crdownload|disabled|dpkg-\w+|ucf-\w+|rpm\w+))$`)

// expand returns the files that some roots stand for, each once. Anything but a folder that can be listed stands for itself.
func expand(roots []string) (paths []string) {
	for _, root := range roots {
		entries, err := os.ReadDir(root)
		if err != nil && (root != settings.RangeDir || !errors.Is(err, fs.ErrNotExist)) {
			paths = append(paths, root)
		}
		for _, entry := range entries {
			if !entry.IsDir() && !leftover.MatchString(entry.Name()) {
				paths = append(paths, filepath.Join(root, entry.Name()))
			}
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// ReadRanges returns the range files that count under some settings.
func ReadRanges(values settings.Raw, last []settings.RangeFile) (files []settings.RangeFile) {
	named := roots(values)
	paths := expand(named)
	former := map[string]settings.RangeFile{}
	room := settings.MaxEntries
	for _, f := range last {
		if len(f.Ranges) > 0 && (slices.Contains(named, f.Path) || slices.Contains(named, filepath.Dir(f.Path))) {
			former[f.Path] = f
			paths = append(paths, f.Path)
		}
	}
	slices.Sort(paths)
	paths = slices.Compact(paths)
	// Each file that is still there keeps its room until it is read, so a new one cannot push it out.
	reserved := map[string]int{}
	for path, f := range former {
		if _, err := os.Stat(path); err == nil {
			reserved[path] = len(f.Ranges)
			room -= len(f.Ranges)
		}
	}
	for _, path := range paths {
		f, err := rereadRanges(path, former[path], room+reserved[path])
		if err != nil {
			f = former[path]
			f.Path = path
			f.Problem = err.Error()
			f.Gone = errors.Is(err, fs.ErrNotExist)
		}
		files = append(files, f)
		if !f.Gone {
			room += reserved[path] - len(f.Ranges)
		}
	}
	return forgetRenamed(files, named)
}

// forgetRenamed drops each file that has left a folder, if the others have all of its ranges.
func forgetRenamed(files []settings.RangeFile, named []string) []settings.RangeFile {
	if !slices.ContainsFunc(files, func(f settings.RangeFile) bool { return f.Gone }) {
		return files
	}
	var present []netip.Prefix
	for _, f := range files {
		for i := 0; i < len(f.Ranges) && !f.Gone; i++ {
			present = append(present, f.Ranges[i].Prefix)
		}
	}
	others := cidr.SetOf(present...)
	return slices.DeleteFunc(files, func(f settings.RangeFile) bool {
		return f.Gone && !slices.Contains(named, f.Path) &&
			!slices.ContainsFunc(f.Ranges, func(r settings.Range) bool { return !others.Covers(r.Prefix) })
	})
}

// rereadRanges reads a file that had other ranges before, or none.
func rereadRanges(path string, before settings.RangeFile, room int) (settings.RangeFile, error) {
	if err := checkRegular(path); err != nil {
		return before, err
	}
	f, unfinished, err := readRanges(path, room)
	if err != nil || unfinished == "" || len(before.Ranges) == 0 {
		return f, err
	}
	// Text has no end mark, and its last range stands in for one.
	end := before.Ranges[len(before.Ranges)-1].Prefix
	if !slices.ContainsFunc(f.Ranges, func(r settings.Range) bool { return r.Prefix == end }) {
		return f, fmt.Errorf("%s looks half written, since it no longer has %s and %s", path, end, unfinished)
	}
	return f, nil
}

// readRanges returns a file's ranges, and what suggests that there are more to come, if anything does.
func readRanges(path string, room int) (f settings.RangeFile, unfinished string, _ error) {
	var format rangefile.Format
	unfinished, err := readText(path, maxRangeFile, func(content io.Reader) (err error) {
		f, format, err = rangefile.Read(path, content, room)
		return err
	})
	if format == rangefile.JSON { // It is whole if it parses.
		unfinished = ""
	}
	return f, unfinished, err
}

// ReadGiven reads the files of a value of EXCLUDE_FROM for one command. All must be good.
// One that is named itself may be a pipe.
func ReadGiven(list string) (files []settings.RangeFile, _ error) {
	named := settings.SplitPaths(list)
	room := settings.MaxEntries
	for _, path := range expand(named) {
		if err := checkRegular(path); err != nil && !slices.Contains(named, path) {
			return nil, err
		}
		f, _, err := readRanges(path, room)
		if err != nil {
			return nil, err
		}
		files = append(files, f)
		room -= len(f.Ranges)
	}
	return files, nil
}

// Check says what is wrong with the files of a value of EXCLUDE_FROM that is about to be stored.
func Check(list string) error {
	paths := expand(settings.SplitPaths(list))
	if len(paths) == 0 {
		return nil
	}
	files := ReadRanges(settings.Raw{settings.ExcludeFrom: list}, nil)
	return Problem(settings.Files{
		Ranges: slices.DeleteFunc(files, func(f settings.RangeFile) bool { return !slices.Contains(paths, f.Path) }),
	})
}

// Problem returns the problem of the first file to have one, with what to do about it.
func Problem(files settings.Files) error {
	if files.SettingsProblem != "" {
		return errors.New(files.SettingsProblem)
	}
	for _, f := range files.Ranges {
		if f.Gone && len(f.Ranges) > 0 {
			return fmt.Errorf("%s; put it back, or to let go of its %s run '%s'", f.Problem, text.Count(len(f.Ranges), "range"),
				ForgetCommand(f.Path))
		} else if f.Problem != "" {
			return errors.New(f.Problem)
		}
	}
	return nil
}

// ForgetCommand returns the command after which a file that is gone counts no more.
func ForgetCommand(path string) string {
	return "sudo safe-ipam set EXCLUDE_FROM-=" + text.ShellWord(path)
}
