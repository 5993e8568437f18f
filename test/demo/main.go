// Command demo replays the nested outage on throwaway Docker daemons, first with
// the built-in IPAM driver and then with safe-ipam.
package main

import (
	"fmt"
	"strings"

	"safe-ipam/test/lab"
)

func main() {
	lab.Run(lab.Engine, demo)
}

func demo(t lab.T) {
	fmt.Println("Setting up. Everything runs in new namespaces, apart from this machine's Docker and network.")
	machine := lab.NewHost(t)
	machine.Connect()
	outer := machine.StartDocker()
	outer.Docker("network create --subnet 172.30.0.0/16 ci")
	addr := outer.Container("job", "--network ci")
	inner := outer.Inside("job").StartDocker()
	inner.Install()

	docker := func(line string, succeeds bool) {
		fmt.Println("   $ docker", line)
		r := inner.TryDocker(line)
		fmt.Println("  ", strings.ReplaceAll(r.String(), "\n", "\n   "))
		if (r.Status == 0) != succeeds {
			t.Fatalf("That was not what this demo expected.")
		}
	}
	egress := func(who string, works, expected bool) {
		fmt.Printf("   ping %s from %s: %s\n", lab.Beyond, who, map[bool]string{true: "works", false: "NO ANSWER"}[works])
		if works != expected {
			t.Fatalf("That was not what this demo expected.")
		}
	}
	jobEgress := func(expected bool) {
		var works bool
		// In real life the outage starts when this cache expires. Docker 29 refills
		// it in a container's first seconds.
		lab.Await(t, "the neighbour cache to settle", func() bool {
			machine.IP("neigh flush all")
			works = inner.Pings(lab.Beyond)
			return works == expected
		})
		egress("the job", works, expected)
	}

	fmt.Printf("\n1. A CI job runs in a container at %s, behind the gateway 172.30.0.1. It has its own Docker daemon.\n", addr)
	jobEgress(true)

	fmt.Println("\n2. The job pins a network to 172.30.0.0/16. The built-in driver agrees, and the new bridge takes the gateway's address.")
	docker("network create --subnet 172.30.0.0/16 app", true)
	jobEgress(false)
	docker("network rm app", true)
	jobEgress(true)

	fmt.Println("\n3. The same pin, with safe-ipam.")
	docker("network create --ipam-driver safe-ipam --subnet 172.30.0.0/16 app", false)
	jobEgress(true)

	fmt.Println("\n4. Without a pin, safe-ipam picks a block that the host does not use.")
	docker("network create --ipam-driver safe-ipam app", true)
	fmt.Printf("   It is %s, and a container on it gets %s.\n", inner.Subnet("app"), inner.Container("web", "--network app"))
	egress("that container", inner.Reaches("web", lab.Beyond), true)
}
