package replica

import (
	"net/netip"
	"testing"

	"safe-ipam/internal/settings"
)

func TestTheCopyOfTheFilesFollowsEachChange(t *testing.T) {
	var r Replica
	for _, step := range []struct {
		listed, exclude, hole string
		excluded              bool
	}{
		{"10.20.0.0/16", "", "", true},
		{"10.30.0.0/16", "", "", false},
		{"10.30.0.0/16", "10.0.0.0/8", "", true},
		{"10.30.0.0/16", "10.0.0.0/8", "10.20.0.0/16", false},
	} {
		files := settings.Files{
			Ranges: []settings.RangeFile{{Ranges: []settings.Range{{Prefix: netip.MustParsePrefix(step.listed)}}}},
		}.Sealed()
		s := r.With(settings.Parse(settings.Raw{settings.Exclude: step.exclude, settings.ExcludeExcept: step.hole}), files)
		if _, excluded := s.Excluded.Find(netip.MustParsePrefix("10.20.0.0/24")); excluded != step.excluded {
			t.Errorf("%+v: 10.20.0.0/24 is excluded: %t", step, excluded)
		}
	}
}
