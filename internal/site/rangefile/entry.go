package rangefile

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
)

// JSON is read by the names of the fields that hold a network's own ranges. A listing has
// many other addresses, such as the addresses of routes, firewall rules and name servers.

// An entry has the fields of all tools.
type entry struct {
	Name, Description string

	// NetBox: a prefix, or an aggregate.
	Prefix                  string
	Status                  struct{ Value string }
	Scope, Site, Role, VLAN struct{ Name string }
	RIR                     *struct{}
	URL                     string

	// AWS: a VPC or a subnet.
	CidrBlock, VpcID, SubnetID                           string
	CidrBlockAssociationSet, Ipv6CidrBlockAssociationSet array[struct {
		CidrBlock, Ipv6CidrBlock           string
		CidrBlockState, Ipv6CidrBlockState struct{ State string }
	}]
	Tags array[struct{ Key, Value string }]

	// Azure: a virtual network.
	AddressSpace           addressSpace
	VirtualNetworkPeerings array[struct {
		Name               string
		RemoteAddressSpace addressSpace
	}]

	// Google Cloud: a subnet.
	IPCidrRange, Ipv6CidrRange, InternalIpv6Prefix, ExternalIpv6Prefix string
	SecondaryIPRanges                                                  array[struct{ RangeName, IPCidrRange string }]
}

type addressSpace struct{ AddressPrefixes array[string] }

type labelled struct{ text, label string }

func (e entry) ranges() (found []labelled) {
	add := func(label string, texts ...string) {
		for _, text := range texts {
			if text != "" {
				found = append(found, labelled{text, label})
			}
		}
	}
	for _, tag := range e.Tags {
		if tag.Key == "Name" {
			e.Name = tag.Value
		}
	}
	label := cmp.Or(e.Name, e.Description, e.Scope.Name, e.Site.Name, e.Role.Name, e.VLAN.Name, e.SubnetID, e.VpcID)
	add(label, e.Prefix, e.CidrBlock, e.IPCidrRange, e.Ipv6CidrRange, e.InternalIpv6Prefix, e.ExternalIpv6Prefix)
	add(label, e.AddressSpace.AddressPrefixes...)
	for _, a := range append(e.CidrBlockAssociationSet, e.Ipv6CidrBlockAssociationSet...) {
		if state := a.CidrBlockState.State + a.Ipv6CidrBlockState.State; state != "disassociated" && state != "failed" {
			add(label, a.CidrBlock, a.Ipv6CidrBlock)
		}
	}
	for _, peering := range e.VirtualNetworkPeerings {
		add(peering.Name, peering.RemoteAddressSpace.AddressPrefixes...)
	}
	for _, secondary := range e.SecondaryIPRanges {
		add(label+" "+secondary.RangeName, secondary.IPCidrRange)
	}
	return found
}

func (e entry) role() role {
	switch {
	case e.Status.Value == "container", e.RIR != nil, strings.Contains(e.URL, "/ipam/aggregates/"):
		return container
	case e.Prefix == "":
		return inUse
	}
	return unstated
}

// unmarshal passes over a field of another type than the one that is meant, since the tools give some names
// to different things.
func unmarshal[T any](raw []byte, into *T) error {
	err := json.Unmarshal(raw, into)
	if _, isOtherType := errors.AsType[*json.UnmarshalTypeError](err); isOtherType {
		return nil
	}
	return err
}

// maxArray bounds an array that is kept, for an element may take 30 times its text in memory.
const maxArray = 1 << 20

// An array is a field of an entry, of at most maxArray bytes.
type array[T any] []T

// UnmarshalJSON implements json.Unmarshaler.
func (a *array[T]) UnmarshalJSON(raw []byte) error {
	if len(raw) > maxArray {
		return fmt.Errorf("one of its lists is larger than the limit of %d MiB; export fewer fields", maxArray>>20)
	}
	return unmarshal(raw, (*[]T)(a))
}
