package lab

import (
	"bytes"
	"go/scanner"
	"go/token"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
)

// A check that some words are missing would pass for ever once they are reworded.
// So these checks fail too if the program no longer has the words at all.

// NeverSays fails if text holds any of safe-ipam's phrases. Where lines were wrapped does not matter.
func NeverSays(t T, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(ownWords(t), phrase) {
			t.Errorf("safe-ipam has no message with %q, so its absence shows nothing", phrase)
		}
	}
	Omits(t, strings.Join(strings.Fields(text), " "), phrases...)
}

// NeverLogs fails if dockerd's log holds any of dockerd's own phrases.
func (d *Docker) NeverLogs(phrases ...string) {
	d.T.Helper()
	path, err := exec.LookPath(dockerd())
	Must(d.T, err)
	program, err := os.ReadFile(path)
	Must(d.T, err)
	for _, phrase := range phrases {
		if !bytes.Contains(program, []byte(phrase)) {
			d.T.Errorf("%s has no message with %q, so its absence shows nothing", path, phrase)
		}
	}
	Omits(d.T, d.Daemon.Log(), phrases...)
}

var words struct {
	sync.Once
	literals strings.Builder
	err      error
}

// ownWords returns the string literals of the program, one on each line.
func ownWords(t T) string {
	root := Root(t)
	words.Do(func() {
		for _, dir := range []string{"internal", "ipam", "plugin", "routes"} {
			if words.err == nil {
				words.err = filepath.WalkDir(filepath.Join(root, dir), addLiterals)
			}
		}
	})
	Must(t, words.err)
	return words.literals.String()
}

func addLiterals(path string, _ fs.DirEntry, err error) error {
	if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
		return err
	}
	source, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var s scanner.Scanner
	s.Init(token.NewFileSet().AddFile(path, -1, len(source)), source, nil, 0)
	for _, kind, literal := s.Scan(); kind != token.EOF; _, kind, literal = s.Scan() {
		if kind == token.STRING {
			text, _ := strconv.Unquote(literal)
			words.literals.WriteString(text + "\n")
		}
	}
	return nil
}
