package site

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
)

// JSON is read by the names of the fields that hold a network's own ranges. A listing has
// many other addresses, such as those of routes, firewall rules and name servers.

func isJSON(content string) bool {
	content = strings.TrimSpace(content)
	return strings.HasPrefix(content, "{") || strings.HasPrefix(content, "[")
}

// A page is a reply that wraps its entries, as those of NetBox and of the aws command do.
type page struct {
	Results, Vpcs, Subnets json.RawMessage
	// Each of these says that there are more.
	Count           int
	Next, NextToken string
}

// parseJSON reads one reply, or several in a row.
func (l *list) parseJSON(content string) error {
	var last page
	entries := 0
	for decoder := json.NewDecoder(strings.NewReader(content)); ; {
		var reply json.RawMessage
		err := decoder.Decode(&reply)
		if syntax, bad := errors.AsType[*json.SyntaxError](err); bad {
			return fmt.Errorf("line %d is not valid JSON (%w); export it again", 1+strings.Count(content[:min(int(syntax.Offset), len(content))], "\n"), err)
		} else if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return errors.New("its JSON breaks off, as if it were half written; export it again")
		}
		var kind struct{ AddressSpace *addressSpace } // One of Azure's networks has subnets too.
		last = page{}
		if reply[0] == '{' {
			_, _ = json.Unmarshal(reply, &last), json.Unmarshal(reply, &kind) // A field of another type is not the one that is meant.
		}
		for _, wrapped := range []json.RawMessage{last.Results, last.Vpcs, last.Subnets} {
			if wrapped != nil && kind.AddressSpace == nil {
				reply = wrapped
			}
		}
		if err := l.addEntries(reply, &entries); err != nil {
			return fmt.Errorf("entry %d: %w", entries, err)
		}
	}
	if last.Next+last.NextToken != "" || last.Count > entries {
		return fmt.Errorf("it is one page of several, with only %d of the entries; export all of them, or append the other pages to this file", entries)
	}
	return nil
}

// addEntries takes an array one entry at a time, so that a long one is refused before it fills the memory.
func (l *list) addEntries(reply json.RawMessage, count *int) error {
	decoder := json.NewDecoder(bytes.NewReader(reply))
	if reply[0] == '[' {
		_, _ = decoder.Token()
	}
	for decoder.More() {
		var raw json.RawMessage
		var e entry
		*count++
		if err := decoder.Decode(&raw); err != nil {
			return err
		} else if raw[0] == '"' { // as from --query
			_ = json.Unmarshal(raw, &e.Prefix)
		} else {
			_ = json.Unmarshal(raw, &e) // The tools give some names to different things.
		}
		found := e.ranges()
		if len(found) == 0 {
			return errors.New("it is no network with a range; give NetBox's prefixes, or what 'aws ec2 describe-vpcs' or 'describe-subnets', " +
				"'az network vnet list' or 'gcloud compute networks subnets list --format=json' prints")
		}
		for _, r := range found {
			prefixes, _, err := cutRange(r.text)
			if err == nil {
				err = l.add(prefixes, r.label, e.Status.Value == "container" || e.RIR != nil)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// An entry has the fields of all tools.
type entry struct {
	Name, Description string

	// NetBox: a prefix, or an aggregate.
	Prefix                  string
	Status                  struct{ Value string }
	Scope, Site, Role, VLAN struct{ Name string }
	RIR                     *struct{}

	// AWS: a VPC or a subnet.
	CidrBlock, VpcID, SubnetID                           string
	CidrBlockAssociationSet, Ipv6CidrBlockAssociationSet []struct {
		CidrBlock, Ipv6CidrBlock           string
		CidrBlockState, Ipv6CidrBlockState struct{ State string }
	}
	Tags []struct{ Key, Value string }

	// Azure: a virtual network.
	AddressSpace           addressSpace
	VirtualNetworkPeerings []struct {
		Name               string
		RemoteAddressSpace addressSpace
	}

	// Google Cloud: a subnet.
	IPCidrRange, Ipv6CidrRange, InternalIpv6Prefix, ExternalIpv6Prefix string
	SecondaryIPRanges                                                  []struct{ RangeName, IPCidrRange string }
}

type addressSpace struct{ AddressPrefixes []string }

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
