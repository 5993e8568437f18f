package site_test

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"golang.org/x/text/encoding/unicode"

	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
	"safe-ipam/test/lab"
)

func spell(files ...settings.RangeFile) string {
	var all []string
	for _, f := range files {
		for _, r := range f.Ranges {
			all = append(all, strings.TrimSpace(r.Prefix.String()+" "+r.Label))
		}
	}
	return strings.Join(all, "|")
}

func given(t *testing.T, content string) (string, error) {
	files, err := site.ReadGiven(lab.WriteFile(t, filepath.Join(t.TempDir(), "list"), content))
	return spell(files...), err
}

func TestFormats(t *testing.T) {
	const offices = "10.20.0.0/16 Berlin office|10.30.0.0/20 Lyon"
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().
		String("Subnet\tName\r\n10.20.0.0/16\tBerlin office\r\n10.30.0.0/20\tLyon\r\n")
	for name, c := range map[string][2]string{
		"text":              {"# offices\n10.20.0.0/16  Berlin office\n\n10.30.0.0/20 # Lyon\n#10.40.0.0/16 closed", offices},
		"text-from-notepad": {"\ufeff10.20.0.0/16\tBerlin office\r\n10.30.0.0 / 20 - Lyon", offices},
		"text-with-a-title": {"Offices\n10.20.0.0/16 Berlin office\n10.30.0.0/20 Lyon\n", offices},
		"text-netmasks":     {"10.20.0.0 255.255.0.0 Berlin office\n10.30.0.0/255.255.240.0 Lyon\n", offices},
		"text-others": {
			"10.1.0.4-10.1.0.9 pool\n10.53.0.53 dns\nfd00:20::/48\n10.0.0.0/8 all of it\n0.0.0.0/0 default\n",
			"10.1.0.4/30 pool|10.1.0.8/31 pool|10.53.0.53/32 dns|fd00:20::/48",
		},
		"text-all-of-a-private-range": {"10.0.0.0/8 all of it\n10.53.0.53 dns\n", "10.0.0.0/8 all of it|10.53.0.53/32 dns"},
		"text-two-on-a-line":          {"10.20.0.0/16, 10.30.0.0/16 Lyon\n", "10.20.0.0/16|10.30.0.0/16 Lyon"},
		"text-harmless-labels": {"10.20.0.0/16 v1.2.3 since 01.02.2026 12:30:00\n10.30.0.0/20 Hall #2 aa:bb:cc:dd:ee:ff gw 10.30.0.1\n",
			"10.20.0.0/16 v1.2.3 since 01.02.2026 12:30:00|10.30.0.0/20 Hall #2 aa:bb:cc:dd:ee:ff gw 10.30.0.1"},
		"csv-mask-first":                  {"Pool,Mask,Network\n10.1.0.4-10.1.0.9,255.255.255.0,10.1.0.0\n", "10.1.0.0/24"},
		"csv-two-columns":                 {"Site,LAN,Voice\nBerlin,10.1.0.0/24,10.2.0.0/24\n", "10.1.0.0/24 Berlin|10.2.0.0/24 Berlin"},
		"csv-a-container-in-any-language": {"Netz;Zustand\n172.16.0.0/12;Behälter\n172.20.0.0/16;Köln\n", "172.20.0.0/16 Köln"},
		"netbox-brief":                    {`[{"prefix": "10.0.0.0/8"}, {"prefix": "10.20.0.0/16"}]`, "10.20.0.0/16"},
		"csv-no-header":                   {"\"10.20.0.0/16\",\"Berlin office\"\r10.30.0.0/20,Lyon\r", offices},
		"netbox-export": {"Prefix,Status,Children,VRF,Utilization,Tenant,Scope,VLAN,Role,Description,Prefix (Flat)\n" +
			"0.0.0.0/0,Container,3,,0.1,,,,,All,0.0.0.0/0\n10.0.0.0/8,Container,2,,1.5,,,,,Private,10.0.0.0/8\n" +
			"10.20.0.0/16,Container,0,,0.0,,BER1,,,Berlin office,10.20.0.0/16\n10.30.0.0/20,Active,0,,0.0,,Lyon,,Users,,10.30.0.0/20\n",
			offices},
		"netbox-aggregates": {"Aggregate,RIR,Description\n10.0.0.0/8,RFC 1918,\n203.0.113.0/24,RIPE,Ours\n", "203.0.113.0/24 Ours"},
		"phpipam-export": {"Section,Subnet,Description,VLAN,VLAN Domain,VRF,Master Subnet\nSites,Europe (folder),Europe,NA,,,/\n" +
			"Sites,10.20.0.0/16,Berlin office,20,default,,10.0.0.0/8\nSites,10.30.0.0/20,Lyon,NA,,,Europe [folder]\n", offices},
		"phpipam-import": {"Section,Subnet,Mask,Description\nSites,10.20.0.0,16,Berlin office\nSites,10.30.0.0,20,Lyon\n", offices},
		"spreadsheet": {"sep=;\nNetzplan;;;\n;;;\nStandort;Gateway;Netz;Netmask\nBerlin office;10.20.0.1;10.20.0.0;255.255.0.0\n;;;\n" +
			"Lyon;192.168.0.1;10.30.0.0;/20\nOslo;;geplant;\n", offices},
		"spreadsheet-unicode-text": {utf16, offices},
		"two-families": {
			"Name,IPv4 CIDR,IPv6 CIDR,Route\nweb,\"10.1.0.0/24, 10.2.0.0/24\",fd00:1::/64,10.0.0.0/8\n",
			"10.1.0.0/24 web|10.2.0.0/24 web|fd00:1::/64 web",
		},
		"netbox-api": {`{"count": 3, "next": null, "previous": null, "results": [
			{"prefix": "10.0.0.0/8", "status": {"value": "container"}, "tags": [{"name": "x"}], "scope": null},
			{"prefix": "10.20.0.0/16", "status": {"value": "active"}, "description": "Berlin office", "custom_fields": {"gateway": "192.168.0.0/16"}},
			{"prefix": "10.30.0.0/20", "description": "", "scope": {"name": "Lyon"}}]}`, offices},
		"netbox-all-pages": {`{"count": 2, "next": "page 2", "results": [{"prefix": "10.20.0.0/16", "description": "Berlin office"}]}
			{"count": 2, "next": null, "results": [{"prefix": "10.30.0.0/20", "site": {"name": "Lyon"}}]}`, offices},
		"aws-vpcs": {`{"Vpcs": [{"CidrBlock": "10.20.0.0/16", "VpcId": "vpc-1", "Tags": [{"Key": "Name", "Value": "prod"}, {"Key": "Peer", "Value": "10.0.0.0/8"}],
			"CidrBlockAssociationSet": [{"CidrBlock": "10.20.0.0/16", "CidrBlockState": {"State": "associated"}},
				{"CidrBlock": "10.21.0.0/16", "CidrBlockState": {"State": "associated"}},
			{"CidrBlock": "10.22.0.0/16", "CidrBlockState": {"State": "disassociated"}}]}]}`, "10.20.0.0/16 prod|10.21.0.0/16 prod"},
		"aws-subnets": {
			`{"Subnets": [{"SubnetId": "subnet-1", "VpcId": "vpc-1", "Ipv6CidrBlockAssociationSet": [{"Ipv6CidrBlock": "2001:db8::/64"}]}]}`,
			"2001:db8::/64 subnet-1",
		},
		"aws-query": {`["10.20.0.0/16", "10.30.0.0/20"]`, "10.20.0.0/16|10.30.0.0/20"},
		"azure": {`[{"name": "hub", "tags": {"env": "prod"}, "addressSpace": {"addressPrefixes": ["10.20.0.0/16"]}, "dhcpOptions": {"dnsServers": ["10.53.0.53"]},
			"subnets": [{"addressPrefix": "10.20.1.0/24", "routeTable": {"routes": [{"addressPrefix": "0.0.0.0/0"}, {"addressPrefix": "10.0.0.0/8"}]}}],
			"virtualNetworkPeerings": [{"name": "to-spoke", "remoteAddressSpace": {"addressPrefixes": ["10.30.0.0/20"]}}]}]`,
			"10.20.0.0/16 hub|10.30.0.0/20 to-spoke"},
		"azure-one-network": {
			`{"name": "hub", "addressSpace": {"addressPrefixes": ["10.20.0.0/16"]}, "subnets": [{"addressPrefix": "10.20.1.0/24"}]}`,
			"10.20.0.0/16 hub",
		},
		"gcloud": {`[{"name": "gke", "gatewayAddress": "10.20.0.1", "ipCidrRange": "10.20.0.0/16", "secondaryIpRanges": [{"rangeName": "pods", "ipCidrRange": "10.32.0.0/14"}]}]`,
			"10.20.0.0/16 gke|10.32.0.0/14 gke pods"},
	} {
		got, err := given(t, c[0])
		lab.Equal(t, name, fmt.Sprint(got, err), fmt.Sprint(c[1], nil))
	}
}

func TestAFileThatCannotBeTrustedNamesTheCause(t *testing.T) {
	for content, cause := range map[string]string{
		"":                                   "is empty",
		"# none yet\n":                       "has no range",
		"[]":                                 "has no range",
		"0.0.0.0/0\n::/0\n":                  "would shut everything",
		"10.1.0.0/16\nBerlin 10.20.0.0/16\n": `line 2: "Berlin 10.20.0.0/16" does not start with a range`,
		"10.20.0.1/16\n":                     "did you mean 10.20.0.0/16?",
		"10.20.0.0/33\n":                     "bad prefix length",
		"10.20/16\n":                         "did you mean 10.20.0.0/16?",
		"10.20.0.0,16,Berlin\n":              "has no prefix length",
		"10.20.0.10-99\n":                    "is not one range",
		"10.20.0.0\n":                        "has no prefix length",
		"10.20.0.1 10.20.0.99\n":             "join the two with a hyphen",
		"Site,Network,Notes\nBerlin,10.1.0.0/24,\nLyon,,10.2.0.0/24\n": `line 3: its only range, "10.2.0.0/24", is in the column "Notes"`,
		"Site,Network\nBerlin,10.1.0.0/24\nLyon,10200000/24\n":         `line 3: "10200000/24" is in a column of ranges, and is none`,
		"PK\x03\x04\x00\x00":                                                     "save it as CSV",
		"<html>Please log in</html>\n":                                           "no column holds ranges",
		"Host,Address\nweb,10.1.0.5\n":                                           "no column holds ranges",
		"Host,Address\nweb,10.1.0.5/24\n":                                        "line 2: 10.1.0.5/24 has host bits set",
		"Site,Network,Mask\nBerlin,10.1.0.0,n/a\n":                               "line 2",
		"Prefix,Name\n10.1.0.0/24,a\n10.2.0.300/24,b\n":                          "line 3",
		"Prefix,Name\n10.1.0.0/24,\"a\n10.2.0.0/24,b\n":                          "quoted-field",
		`{"count": 9, "next": "x", "results": [{"prefix": "10.1.0.0/24"}]}`:      "one page of several",
		`{"count": 9, "next": null, "results": [{"prefix": "10.1.0.0/24"}]}`:     "one page of several",
		`{"Vpcs": [{"CidrBlock": "10.1.0.0/24"}], "NextToken": "x"}`:             "one page of several",
		`{"Vpcs": [{"CidrBlock": "10.1.0.0/24"}`:                                 "half written",
		"[\n{\"prefix\": \"10.1.0.0/24\"},\n]":                                   "line 3: what starts there is not valid JSON",
		`{"detail": "Invalid token"}`:                                            "no network with a range",
		`{"RouteTables": [{"Routes": [{"DestinationCidrBlock": "0.0.0.0/0"}]}]}`: "no network with a range",
	} {
		_, err := given(t, content)
		lab.Contains(t, fmt.Sprint(err), "/list", cause)
	}
}

// The files in testdata have 10.30.0.0/16 as people write it, but for that of Infoblox.
func TestSamples(t *testing.T) {
	const berlin, paris = "10.20.0.0/16 Berlin|", "10.30.0.0/16 Paris"
	for name, want := range map[string]string{
		"container-in-french.csv": paris,
		"excel-dash.csv":          "line 3: it is unclear whether 10.30.0.1 and 10.30.255.254 have all between them in use",
		"failed-lookup.csv":       berlin + "10.30.0.0/16 N/A",
		"header-holds-hop.csv":    berlin + "10.30.0.0/16 Berlin",
		"infoblox-ipv6.csv":       "fd00:30::/64 Paris",
		"netmask-word.txt":        "line 1: 10.30.0.1/16 has host bits set: did you mean 10.30.0.0/16?",
		"same-column-twice.csv":   "10.30.0.0/16 Actif",
		"shifted-row.csv":         berlin + paris,
		"span-with-a-word.txt":    "10.30.128.0/18 Paris|10.30.192.0/19 Paris",
		"start-and-end.csv":       "line 1: it is unclear whether 10.30.0.1 and 10.30.255.254 have all between them in use",
		"two-in-a-cell.csv":       berlin + "10.30.0.0/16 Berlin",
		"two-on-a-line.txt":       "line 1: it is unclear whether 10.20.0.0/16 and 10.30.0.0/16 have all between them in use",
		"wildcard.csv":            `line 3: "10.30.x.x" is not`,
	} {
		t.Run(name, func(t *testing.T) {
			files, err := site.ReadGiven(filepath.Join("testdata", name))
			got := fmt.Sprint(spell(files...), err)
			lab.Contains(t, got, want)
			lab.Omits(t, got, "10.0.0.0/8")
		})
	}
}

func TestWhatIsLeftOutIsNoted(t *testing.T) {
	const content = "Network,Parent,Gateway\n10.0.0.0/8,,\n10.1.0.0/24,10.1.0.0/16,10.1.0.1\n" +
		"10.2.0.0/24,10.2.0.0/16,192.168.0.1\n0.0.0.0/0,,\n"
	files, err := site.ReadGiven(lab.WriteFile(t, filepath.Join(t.TempDir(), "list"), content))
	lab.Must(t, err)
	lab.Equal(t, "ranges", spell(files...), "10.1.0.0/24|10.2.0.0/24")
	lab.Equal(t, "notes", strings.Join(files[0].Notes, "\n"), `10.1.0.0/16 and 1 more are left out in the column "Parent"
192.168.0.1 is left out in the column "Gateway"
0.0.0.0/0 is left out as a default route
10.0.0.0/8 is left out as a container of narrower ranges`)
}

func TestAPipeInAFolderIsRefused(t *testing.T) {
	dir := t.TempDir()
	lab.Must(t, unix.Mkfifo(filepath.Join(dir, "pipe"), 0o600))
	_, err := site.ReadGiven(dir)
	lab.Contains(t, fmt.Sprint(err), "pipe is not a regular file")
	lab.Contains(t, fmt.Sprint(site.Check(dir)), "pipe is not a regular file")
}

func manyRanges(first, n int) string {
	var b strings.Builder
	for i := first; i < first+n; i++ {
		fmt.Fprintf(&b, "10.%d.%d.%d/26 desk %d\n", i>>10, i>>2&255, i&3<<6, i)
	}
	return b.String()
}

func TestTheLimitIsForAllFilesAndSparesThoseThatCount(t *testing.T) {
	dir := t.TempDir()
	values := settings.Raw{settings.ExcludeFrom: dir}
	lab.WriteFile(t, filepath.Join(dir, "b"), manyRanges(0, settings.MaxEntries-1))
	files := site.ReadRanges(values, nil)
	lab.WriteFile(t, filepath.Join(dir, "a"), manyRanges(settings.MaxEntries, 2))
	files = site.ReadRanges(values, files)
	lab.Contains(t, files[0].Problem, "line 2", "limit of 100000 ranges")
	lab.Equal(t, "the file that was there", fmt.Sprint(len(files[1].Ranges), files[1].Problem), "99999")
}
