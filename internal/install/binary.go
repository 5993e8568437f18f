package install

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"slices"
)

// readBinary returns the program for the plugins, if it can run in one. The engine
// checks nothing, and would find out only with the old plugin gone.
func readBinary(path, arch string) ([]byte, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	program, err := elf.NewFile(bytes.NewReader(content))
	if err != nil {
		return nil, fmt.Errorf("%s is not a Linux program; give a safe-ipam binary", path)
	}
	if slices.ContainsFunc(program.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return nil, errors.New("this binary needs shared libraries, and a plugin has none; build it with 'make build', or with CGO_ENABLED=0")
	}
	machines := map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64, "arm": elf.EM_ARM, "ppc64le": elf.EM_PPC64, "riscv64": elf.EM_RISCV, "s390x": elf.EM_S390}
	if machine, known := machines[arch]; known && machine != program.Machine {
		return nil, fmt.Errorf("the engine runs on %s, and this binary does not; give one that does with --binary", arch)
	}
	return content, nil
}
