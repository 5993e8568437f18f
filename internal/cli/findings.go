package cli

import (
	"fmt"
	"slices"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/terminal"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/codes"
)

// This file prints findings, and the summary that comes before them.

// printSummary answers in one sentence how the host stands, and then says what a pending restart means.
func (c *cli) printSummary(p audit.Protection) {
	c.stdout.Heading(terminal.Strong.Span(p.Summary))
	switch next := "The next restart or reboot brings " + p.Pending + "."; {
	case p.Room != nil:
		c.stdout.Text("  ", fmt.Sprintf("Docker has room for %s now. %s", text.Count(*p.Room, "more network"), next))
	case p.Pending != "":
		c.stdout.Text("  ", next)
	}
}

// printReport prints first the one command that cures several findings, with its findings, and then the others.
func (c *cli) printReport(fix string, findings []api.Finding) {
	sharesFix := func(f api.Finding) bool { return f.SharesFix }
	others := slices.DeleteFunc(slices.Clone(findings), sharesFix)
	if fix == "" {
		c.printFindings(others)
		return
	}
	c.printf("")
	c.printf("One command cures what follows:")
	c.stdout.Command(fix)
	c.printFindings(slices.DeleteFunc(slices.Clone(findings), func(f api.Finding) bool { return !sharesFix(f) }))
	if len(others) == 0 {
		return
	}
	c.printf("")
	c.printf("Apart from that:")
	for i, f := range others {
		if f.Severity == api.Note && f.File == "" { // Its advice can wait, and may be another by then.
			others[i].Fix = nil
		}
	}
	c.printFindings(others)
}

// printFindings says once what several networks have in common, unless each has a command of its own.
func (c *cli) printFindings(findings []api.Finding) {
	var groups [][]api.Finding
	indexes := map[string]int{}
	for _, f := range findings {
		rest, isAboutSubnet := afterSubnet(f)
		key := fmt.Sprint(f.Severity, f.Code, f.File, rest)
		if i, known := indexes[key]; known && isAboutSubnet && printsNoFix(f) && printsNoFix(groups[i][0]) {
			groups[i] = append(groups[i], f)
			continue
		}
		indexes[key] = len(groups)
		groups = append(groups, []api.Finding{f})
	}
	for _, group := range groups {
		c.printGroup("", group...)
	}
}

func printsNoFix(f api.Finding) bool {
	return f.SharesFix || len(f.Fix) == 0
}

// afterSubnet returns what a message says of a network's subnet, if the message starts with the subnet.
func afterSubnet(f api.Finding) (rest string, found bool) {
	rest, found = strings.CutPrefix(f.Message, fmt.Sprintf("subnet %s ", f.Subnet))
	return rest, found && f.Network != ""
}

// printGroup prints findings that differ only in their network and its subnet.
func (c *cli) printGroup(lead string, group ...api.Finding) {
	first := group[0]
	if strings.HasPrefix(first.Message, first.File) {
		first.File = ""
	}
	message := place(first.File, first.Network) + first.Message
	if len(group) > 1 {
		var names []string
		for _, f := range group {
			names = append(names, f.Network)
		}
		rest, _ := afterSubnet(first)
		message = fmt.Sprintf("%snetworks %s: each subnet %s", place(first.File, ""), text.Some(names), rest)
	}
	style := map[api.Severity]terminal.Style{api.Error: terminal.Bad, api.Warning: terminal.Caution}[first.Severity]
	c.stdout.Item(style.Span(fmt.Sprintf("%s%s [%s]:", lead, first.Severity, first.Code)), message)

	said := map[codes.Code]bool{}
	for _, f := range group {
		for _, follows := range f.Consequences {
			if !said[follows.Code] {
				said[follows.Code] = true
				c.stdout.Text("  - ", fmt.Sprintf("hence [%s]: %s", follows.Code, follows.Message))
			}
		}
	}
	if printsNoFix(first) {
		return
	}
	for _, line := range first.Fix {
		c.stdout.Command(line)
	}
}

// place says where something was found, as the start of a line.
func place(file, network string) (s string) {
	if file != "" {
		s = file + ": "
	}
	if network != "" {
		s += "network " + network + ": "
	}
	return s
}
