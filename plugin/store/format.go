package store

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"net/netip"
	"strconv"
	"strings"
	"time"

	bolt "go.etcd.io/bbolt"

	"safe-ipam/internal/settings"
	"safe-ipam/ipam/state"
)

// version is the format that this release writes. README.md describes it.
const version = 3

// ErrTooNew marks a file of a later format.
var ErrTooNew = errors.New("it is left untouched")

// Buckets, and the keys of the meta bucket.
const (
	metaBucket    = "meta"
	grantBucket   = "pools"
	leaseBucket   = "leases"
	keyBucket     = "keys"
	memoryBucket  = "memory"
	historyBucket = "history"
	overlayBucket = "overlays"
	// fileBucket has one large record. Beside the digest, that would be written again with each change.
	fileBucket = "files"

	versionKey  = "version"
	digestKey   = "digest"
	hostKey     = "host"
	settingsKey = "settings"
	bootKey     = "boot"
)

func buckets() []string {
	return []string{metaBucket, grantBucket, leaseBucket, keyBucket, memoryBucket, historyBucket, overlayBucket, fileBucket}
}

// checksum hashes one record. bbolt checksums only its meta pages, so a flipped
// bit in a lease would give an address out twice. The file's digest is the sum
// of all checksums, which a commit can update without reading the rest.
func checksum(bucket string, key, value []byte) uint64 {
	h := fnv.New64a()
	for _, part := range [][]byte{[]byte(bucket), {0}, key, {0}, value} {
		_, _ = h.Write(part)
	}
	return h.Sum64()
}

// A writer changes records and keeps the digest in step. It stops at its first
// error, which finish returns.
type writer struct {
	tx     *bolt.Tx
	digest uint64
	err    error
}

// set stores value, or deletes the record if value is nil.
func (w *writer) set(bucket string, key, value []byte) {
	if w.err != nil {
		return
	}
	var b *bolt.Bucket
	if b, w.err = w.tx.CreateBucketIfNotExists([]byte(bucket)); w.err != nil {
		return
	}
	if old := b.Get(key); old != nil {
		w.digest -= checksum(bucket, key, old)
	}
	if value == nil {
		w.err = b.Delete(key)
		return
	}
	w.digest += checksum(bucket, key, value)
	w.err = b.Put(key, value)
}

func (w *writer) finish() error {
	if w.err != nil {
		return w.err
	}
	return w.tx.Bucket([]byte(metaBucket)).Put([]byte(digestKey), binary.BigEndian.AppendUint64(nil, w.digest))
}

// initialise fills a new file.
func initialise(tx *bolt.Tx, records Records) error {
	w := writer{tx: tx}
	for _, name := range buckets() {
		_, err := tx.CreateBucket([]byte(name))
		w.err = errors.Join(w.err, err)
	}
	w.set(metaBucket, []byte(versionKey), []byte(strconv.Itoa(version)))
	w.records(records.Records, true)
	w.settings(records.Settings, records.Files)
	w.overlays(records.Overlays)
	return w.finish()
}

// apply changes a file that exists.
func apply(tx *bolt.Tx, write func(*writer)) error {
	digest := tx.Bucket([]byte(metaBucket)).Get([]byte(digestKey))
	w := writer{tx: tx, digest: binary.BigEndian.Uint64(digest)}
	write(&w)
	return w.finish()
}

func (w *writer) settings(stored *settings.Stored, files *settings.Files) {
	if stored != nil {
		value, _ := json.Marshal(stored) // Text cannot fail.
		w.set(metaBucket, []byte(settingsKey), value)
	}
	if files != nil {
		value, _ := json.Marshal(files) // None of its types can fail.
		w.set(fileBucket, []byte(fileBucket), value)
	}
}

func (w *writer) records(r state.Records, keep bool) {
	set := func(bucket, key string, value []byte, err error) {
		w.err = errors.Join(w.err, err)
		if !keep {
			value = nil
		}
		w.set(bucket, []byte(key), value)
	}
	if r.Meta != nil {
		value, err := json.Marshal(r.Meta)
		set(metaBucket, hostKey, value, err)
	}
	for _, grant := range r.Grants {
		value, err := json.Marshal(grant)
		set(grantBucket, grant.ID.String(), value, err)
	}
	for _, lease := range r.Leases {
		set(leaseBucket, string(lease.Addr.AsSlice()), encodeLease(lease), nil)
	}
	for _, key := range r.Keys {
		value, err := json.Marshal(key)
		set(keyBucket, strconv.Itoa(key.Subnet.Addr().BitLen())+"/"+key.Name, value, err)
	}
	for _, hint := range r.Hints {
		value, err := json.Marshal(hint)
		set(memoryBucket, hint.Prefix.String(), value, err)
	}
	for _, past := range r.History {
		value, err := json.Marshal(past)
		set(historyBucket, string(past.Kind)+"/"+past.Prefix.String(), value, err)
	}
}

// overlays appends to the log.
func (w *writer) overlays(log state.Log) {
	if log.Whole {
		w.set(metaBucket, []byte(bootKey), fmt.Append(nil, log.Boot))
	}
	for _, e := range log.Events {
		n, _ := w.tx.Bucket([]byte(overlayBucket)).NextSequence() // It fails only where set does.
		w.set(overlayBucket, binary.BigEndian.AppendUint64(nil, n), encodeEvent(e))
	}
}

func encodeEvent(e state.Event) []byte {
	addr, _ := e.Addr.MarshalText() // It never fails.
	line := fmt.Appendf(nil, "%s %s %s", e.Op, e.ID, addr)
	if !e.Chosen.IsZero() {
		line = e.Chosen.UTC().AppendFormat(append(line, ' '), time.RFC3339Nano)
	}
	return bytes.TrimSpace(line)
}

func decodeEvent(line string) (e state.Event, err error) {
	fields := append(strings.Fields(line), "", "", "", "")
	e.Op = state.Op(fields[0])
	e.ID, err = state.ParsePoolID(fields[1])
	e.Addr, _ = netip.ParseAddr(fields[2])
	e.Chosen, _ = time.Parse(time.RFC3339Nano, fields[3])
	return e, err
}

// Leases are many and are read at every start, so they are not JSON.
const (
	leaseHeld = 1 << iota
	leaseFixed
	leaseUseShift = 2
	leaseHeader   = 17 // flags, boot and time; the pool's id follows
)

func encodeLease(l state.Lease) []byte {
	flags := byte(l.Use) << leaseUseShift
	if l.Held {
		flags |= leaseHeld
	}
	if l.Fixed {
		flags |= leaseFixed
	}
	b := binary.BigEndian.AppendUint64([]byte{flags}, uint64(l.Boot))
	b = binary.BigEndian.AppendUint64(b, uint64(l.Since.UnixMilli()))
	return append(b, l.Pool.String()...)
}

// A reader collects records. Grants must come before leases.
type reader struct {
	Records
	format int
	ids    map[string]state.PoolID // the ids of the grants, and the tagged ones seen so far
}

func (r *reader) record(bucket string, key, value []byte) error {
	switch bucket {
	case metaBucket:
		switch string(key) {
		case hostKey:
			return json.Unmarshal(value, &r.Meta)
		case settingsKey:
			return json.Unmarshal(value, &r.Settings)
		case bootKey:
			r.Overlays.Whole = true
			return json.Unmarshal(value, &r.Overlays.Boot)
		}
	case fileBucket:
		return json.Unmarshal(value, &r.Files)
	case overlayBucket:
		e, err := decodeEvent(string(value))
		r.Overlays.Events = append(r.Overlays.Events, e)
		return err
	case grantBucket:
		id, err := state.ParsePoolID(string(key))
		if err := errors.Join(err, appendJSON(&r.Grants, value)); err != nil {
			return err
		}
		grant := &r.Grants[len(r.Grants)-1]
		r.ids[string(key)] = id
		grant.ID = id.GrantID
		if r.format == 1 {
			return migrateGrant(grant, value)
		}
	case leaseBucket:
		return r.lease(key, value)
	case keyBucket:
		return appendJSON(&r.Keys, value)
	case memoryBucket:
		return appendJSON(&r.Hints, value)
	case historyBucket:
		return appendJSON(&r.History, value)
	}
	return nil
}

func (r *reader) lease(key, value []byte) error {
	addr, _ := netip.AddrFromSlice(key)
	id := r.pool(value[min(leaseHeader, len(value)):])
	if !id.Subnet.Contains(addr) {
		return fmt.Errorf("the lease of %s is in no pool", addr)
	}
	lease := state.Lease{
		Addr:  addr,
		Pool:  id,
		Use:   state.Use(value[0] >> leaseUseShift),
		Held:  value[0]&leaseHeld != 0,
		Fixed: value[0]&leaseFixed != 0,
		Boot:  state.Boot(binary.BigEndian.Uint64(value[1:])),
		Since: time.UnixMilli(int64(binary.BigEndian.Uint64(value[9:]))).UTC(),
	}
	// Format 1 did not tell an auxiliary address from a container's fixed one.
	if r.format == 1 && lease.Held && lease.Fixed {
		lease.Use = state.UseUnsure
	}
	r.Leases = append(r.Leases, lease)
	return nil
}

// pool returns the zero id unless text is the id of a grant that has been read.
func (r *reader) pool(text []byte) state.PoolID {
	if _, known := r.ids[string(text)]; !known {
		if id, _ := state.ParsePoolID(string(text)); r.ids[id.GrantID.String()].GrantID == id.GrantID {
			r.ids[string(text)] = id
		}
	}
	return r.ids[string(text)]
}

func appendJSON[T any](list *[]T, value []byte) error {
	var record T
	err := json.Unmarshal(value, &record)
	*list = append(*list, record)
	return err
}

// read returns all records as they are in this release, and the file's format.
func read(tx *bolt.Tx) (_ Records, format int, _ error) {
	meta := tx.Bucket([]byte(metaBucket))
	if meta == nil {
		return Records{}, 0, damaged(errors.New("it has no meta bucket"))
	}
	// The version comes first, for a later format may compute its digest otherwise.
	format, _ = strconv.Atoi(string(meta.Get([]byte(versionKey))))
	if format > version {
		return Records{}, 0, fmt.Errorf("%s has format %d and this safe-ipam reads format %d, so %w; "+
			"upgrade safe-ipam again, or move the file away and run 'safe-ipam repair'", tx.DB().Path(), format, version, ErrTooNew)
	}
	r := reader{format: format, ids: map[string]state.PoolID{}}
	var sum uint64
	for _, name := range buckets() {
		b := tx.Bucket([]byte(name))
		isOptional := format < 2 && name == historyBucket || format < 3 && name == overlayBucket || name == fileBucket
		if b == nil && isOptional {
			continue
		}
		if b == nil {
			return Records{}, 0, damaged(fmt.Errorf("it has no %s bucket", name))
		}
		if name == leaseBucket {
			r.Leases = make([]state.Lease, 0, b.Stats().KeyN)
		}
		if err := b.ForEach(func(key, value []byte) error {
			if name != metaBucket || string(key) != digestKey {
				sum += checksum(name, key, value)
			}
			return r.record(name, key, value)
		}); err != nil {
			return Records{}, 0, damaged(err)
		}
	}
	if !bytes.Equal(meta.Get([]byte(digestKey)), binary.BigEndian.AppendUint64(nil, sum)) {
		return Records{}, 0, damaged(errors.New("its records do not match their digest"))
	}
	return r.Records, format, nil
}
