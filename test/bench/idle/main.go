// Command idle is a plugin that does as little as dockerd allows, to compare safe-ipam with.
// Its arguments are "authz", "ipam", or "ipam FILE" for a driver that syncs each subnet to a file.
package main

import (
	"errors"
	"log"
	"os"

	"github.com/docker/go-plugins-helpers/authorization"
	"github.com/docker/go-plugins-helpers/ipam"
	"golang.org/x/sys/unix"
)

const socketName = "idle"

func main() {
	if os.Args[1] == "authz" {
		log.Fatal(authorization.NewHandler(allowAll{}).ServeUnix(socketName, 0))
	}
	var driver oneSubnet
	if len(os.Args) > 2 {
		file, err := os.Create(os.Args[2])
		if err != nil {
			log.Fatal(err)
		}
		driver.file = file
	}
	log.Fatal(ipam.NewHandler(driver).ServeUnix(socketName, 0))
}

type allowAll struct{}

func (allowAll) AuthZReq(authorization.Request) authorization.Response {
	return authorization.Response{Allow: true}
}

func (allowAll) AuthZRes(authorization.Request) authorization.Response {
	return authorization.Response{Allow: true}
}

// oneSubnet gives each network the same subnet and gateway.
type oneSubnet struct {
	// file, if there is one, gets the cheapest write that outlasts a power cut: in place, with one sync.
	file *os.File
}

const subnet, gateway = "10.99.0.0/24", "10.99.0.1/24"

func (oneSubnet) GetCapabilities() (*ipam.CapabilitiesResponse, error) {
	return &ipam.CapabilitiesResponse{}, nil
}

func (oneSubnet) GetDefaultAddressSpaces() (*ipam.AddressSpacesResponse, error) {
	return &ipam.AddressSpacesResponse{LocalDefaultAddressSpace: "local", GlobalDefaultAddressSpace: "global"}, nil
}

func (d oneSubnet) RequestPool(*ipam.RequestPoolRequest) (*ipam.RequestPoolResponse, error) {
	response := &ipam.RequestPoolResponse{PoolID: subnet, Pool: subnet}
	if d.file == nil {
		return response, nil
	}
	_, err := d.file.WriteAt([]byte(subnet), 0)
	return response, errors.Join(err, unix.Fdatasync(int(d.file.Fd())))
}

func (oneSubnet) RequestAddress(*ipam.RequestAddressRequest) (*ipam.RequestAddressResponse, error) {
	return &ipam.RequestAddressResponse{Address: gateway}, nil
}

func (oneSubnet) ReleasePool(*ipam.ReleasePoolRequest) error { return nil }

func (oneSubnet) ReleaseAddress(*ipam.ReleaseAddressRequest) error { return nil }
