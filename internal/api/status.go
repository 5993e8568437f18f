package api

import (
	"fmt"
	"slices"

	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/state"
)

// Status is the driver's view of the host and of itself.
type Status struct {
	Version string `json:"version,omitempty"`
	// Agent says that an agent is looking after this driver.
	Agent    bool              `json:"agent"`
	Settings settings.Settings `json:"settings"`
	// Values has each setting as it was given, the agent's too, and its source.
	Values []settings.Value `json:"setting_values,omitempty"`
	// RangeFiles describes the files that count, and FilesFollowed says that a change of them needs no command.
	RangeFiles    []RangeFileUse `json:"range_files"`
	FilesFollowed bool           `json:"files_followed"`
	// BadSetting says why new networks are being refused, if they are, and BadNames lists the settings that it is about.
	BadSetting string          `json:"bad_setting,omitempty"`
	BadNames   []settings.Name `json:"bad_setting_names,omitempty"`

	ipam.Status
}

// A RangeFileUse describes a range file as it was when last good.
type RangeFileUse struct {
	Path    string `json:"path"`
	Ranges  int    `json:"ranges"`
	LeftOut int    `json:"left_out"`
	// Notes say what each rule leaves out of it.
	Notes []string `json:"notes,omitempty"`
	// Problem says why it cannot be used as it is now.
	Problem string `json:"problem,omitempty"`
}

// Problems says why requests are being refused, if they are.
func (s Status) Problems() []string {
	problems := []string{s.BadSetting, s.BadState}
	if len(s.LostOverlays) > 0 {
		problems = append(problems, fmt.Sprintf("the driver has lost its record of %s, such as %s, and gives them no addresses; "+
			"if this node still leads the Swarm, restart Docker here, and else run 'safe-ipam repair'",
			text.Count(len(s.LostOverlays), "overlay"), s.LostOverlays[0]))
	}
	return slices.DeleteFunc(problems, func(problem string) bool { return problem == "" })
}

// InForce returns the value of each setting.
func (s Status) InForce() settings.Raw {
	raw := settings.Raw{}
	for _, v := range s.Values {
		raw[v.Name] = v.Value
	}
	return raw
}

// NameNetworks fills in the names of the networks from dockerd's subnets.
func (s Status) NameNetworks(subnets []ipam.NetworkSubnet) {
	names := map[state.GrantID][]string{}
	for _, subnet := range subnets {
		id, _ := state.NewGrantID(subnet.Subnet, subnet.Range)
		names[id] = append(names[id], subnet.Network)
	}
	for i, use := range s.Networks {
		s.Networks[i].Names = append([]string{}, names[state.GrantID{Subnet: use.Subnet, Range: use.Range}]...)
	}
}
