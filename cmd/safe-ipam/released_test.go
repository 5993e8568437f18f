package main

import (
	"cmp"
	"context"
	"encoding"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"safe-ipam/internal/api"
	"safe-ipam/internal/compose"
	"safe-ipam/internal/daemonjson"
	"safe-ipam/internal/doctor"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/plugin"
	"safe-ipam/routes"
	"safe-ipam/routes/guest"
	"safe-ipam/test/lab"
)

// These are the released functions that another module can call.
var (
	_ func(string, string, bool, map[string]string) (ipam.Request, error)                = ipam.ParseRequest
	_ func() int                                                                         = routes.FlowCount
	_ func(context.Context, string, netip.Prefix, netip.AddrPort) (guest.Outcome, error) = guest.Connect
	_ string                                                                             = plugin.DefaultSocket
	_                                                                                    = func() { _, _ = routes.Sockets(); _, _ = routes.Lookup(netip.Addr{}, netip.Addr{}) }
)

// testdata/released.txt lists the names that people's programs rely on. Lines are
// added to it at a release, and never changed or removed.
func TestReleasedInterfaceIsStillThere(t *testing.T) {
	released, err := os.ReadFile("testdata/released.txt")
	lab.Must(t, err)
	now := currentInterface(t)
	for line := range strings.SplitSeq(strings.TrimSpace(string(released)), "\n") {
		if !now[line] {
			t.Errorf("gone or changed: %s", line)
		}
		delete(now, line)
	}
	t.Logf("not released yet:\n%s", strings.Join(slices.Sorted(maps.Keys(now)), "\n"))
}

// A surface is a set of public names, each with what it is.
type surface map[string]bool

func (s surface) add(words ...string) {
	s[strings.Join(strings.Fields(strings.Join(words, " ")), " ")] = true
}

func currentInterface(t *testing.T) surface {
	s, c := surface{}, &cli{engine: engine.NewTarget()}
	s.addCommand(c.rootCommand())
	s.addCommand(c.underDocker(&cobra.Command{}))
	s.add("socket", plugin.DefaultSocket)
	for _, name := range settings.Names() {
		s.add("setting", string(name))
	}
	for _, option := range []string{"size=24", "prefer=10.1.0.0/24", "key=web", "allow-overlap=true", "network-driver=macvlan", "network-driver=ipvlan"} {
		name, value, _ := strings.Cut(option, "=")
		if _, err := ipam.ParseRequest("", "", false, map[string]string{name: value}); err == nil {
			s.add("option", option)
		}
	}

	for _, source := range []struct{ kind, file, pattern string }{
		{"make", "Makefile", `(?m)^([a-z]+):`},
		{"make variable", "Makefile", `(?m)^([A-Z_]+) +\?=`},
		{"plugin setting", "internal/install/driver.json", `"name": "([A-Z_]+)"`},
		{"route", "plugin/handler.go", `"(/IpamDriver\.\w+)"`},
		{"route", "internal/api/api.go", `"(/SafeIPAM\.\w+)"`},
		{"code", "internal/api/finding.go", `Code = "(.*)"`},
		{"severity", "internal/api/finding.go", `Severity = "(.*)"`},
		{"action", "internal/api/repair.go", `Action = "(.*)"`},
		{"kind", "internal/host/obstacle.go", `Kind = "(.*)"`},
	} {
		content, err := os.ReadFile("../../" + source.file)
		lab.Must(t, err)
		for _, match := range regexp.MustCompile(source.pattern).FindAllStringSubmatch(string(content), -1) {
			s.add(source.kind, match[1])
		}
	}

	for name, typ := range map[string]reflect.Type{
		"check": reflect.TypeFor[compose.Report](), "daemon-config": reflect.TypeFor[daemonjson.Config](),
		"doctor": reflect.TypeFor[doctor.Report](), "pick": reflect.TypeFor[api.Verdict](), "repair": reflect.TypeFor[repairResult](),
		"status": reflect.TypeFor[statusResult](), "version": reflect.TypeFor[buildInfo](),
		api.PickPath: reflect.TypeFor[api.PickRequest](), api.CheckPath: reflect.TypeFor[[]api.Pin](), api.RepairPath: reflect.TypeFor[api.RepairRequest](),
	} {
		s.addJSON(name+" ", typ)
	}
	for name, typ := range map[string]reflect.Type{
		"ipam.AddressRequest": reflect.TypeFor[ipam.AddressRequest](), "ipam.Collision": reflect.TypeFor[ipam.Collision](),
		"ipam.Grant":     reflect.TypeFor[ipam.Grant](),
		"plugin.Sockets": reflect.TypeFor[plugin.Sockets](), "guest.Outcome": reflect.TypeFor[guest.Outcome](),
	} {
		for field := range typ.Fields() {
			if field.IsExported() {
				s.add("go", name+"."+field.Name)
			}
		}
	}
	return s
}

func (s surface) addCommand(cmd *cobra.Command) {
	s.add("command", cmd.CommandPath())
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
		takes := "VALUE"
		if f.NoOptDefVal != "" {
			takes = ""
		}
		s.add("flag", cmd.CommandPath(), "--"+f.Name, takes)
		if f.Shorthand != "" {
			s.add("flag", cmd.CommandPath(), "-"+f.Shorthand, takes)
		}
	})
	for _, sub := range cmd.Commands() {
		s.addCommand(sub)
	}
}

// addJSON adds the path and the type of each value, and whether it may be absent.
func (s surface) addJSON(path string, typ reflect.Type) {
	switch kind := typ.Kind(); {
	case typ.String() == "*big.Int":
		s.add("json", path, "number")
	case typ.Implements(reflect.TypeFor[encoding.TextMarshaler]()):
		s.add("json", path, "string")
	case kind == reflect.Slice || kind == reflect.Map:
		s.addJSON(path+map[reflect.Kind]string{reflect.Slice: "[]", reflect.Map: "{}"}[kind], typ.Elem())
	case kind == reflect.Struct:
		for field := range typ.Fields() {
			name, omit, _ := strings.Cut(field.Tag.Get("json"), ",")
			if omit != "" {
				name += "?"
			}
			if field.Anonymous && name == "" {
				s.addJSON(path, field.Type)
			} else if field.IsExported() && name != "-" {
				s.addJSON(fmt.Sprint(path, ".", cmp.Or(name, field.Name)), field.Type)
			}
		}
	case kind == reflect.Bool || kind == reflect.String:
		s.add("json", path, kind.String())
	default:
		s.add("json", path, "number")
	}
}
